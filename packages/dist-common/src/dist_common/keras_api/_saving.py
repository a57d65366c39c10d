"""Every function by which Keras or KerasHub writes a model."""

from typing import Any, NamedTuple

import keras
from keras.src.export.saved_model_export_archive import BaseSavedModelExportArchive
from keras.src.export.xla_saved_model_archive import XLASavedModelArchive
from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import saving_lib
from keras.src.utils import io_utils


class Writer(NamedTuple):
    """Its first parameter is what it saves, and its second the path."""

    #: For KerasHub, which may never be imported, the name of a module and of a class in it.
    owner: Any
    name: str
    #: Whether it makes the folders that lead to its path.
    makes_folders: bool = False


ARCHIVES = BaseSavedModelExportArchive, XLASavedModelArchive
#: Keras looks these up at each call, so they are reached however the script imported its own.
WRITERS = [
    Writer(saving_lib, "save_model"),
    Writer(saving_lib, "save_weights_only"),
    Writer(legacy_h5_format, "save_model_to_hdf5", makes_folders=True),
    Writer(keras.Model, "export", makes_folders=True),
    Writer(keras.saving.KerasFileEditor, "save"),
    *(Writer(archive, "write_out", makes_folders=True) for archive in ARCHIVES),
]
_BACKBONE = "keras_hub.src.models.backbone", "Backbone"
_TOKENIZER = "keras_hub.src.tokenizers.tokenizer", "Tokenizer"
HUB_WRITERS = [
    Writer(_BACKBONE, "save_lora_weights"),
    *(
        Writer(owner, "save_to_preset", makes_folders=True)
        for owner in (
            _BACKBONE,
            _TOKENIZER,
            ("keras_hub.src.models.task", "Task"),
            ("keras_hub.src.models.preprocessor", "Preprocessor"),
            ("keras_hub.src.layers.preprocessing.audio_converter", "AudioConverter"),
            ("keras_hub.src.layers.preprocessing.image_converter", "ImageConverter"),
        )
    ),
    *(
        Writer(owner, "export_to_transformers", makes_folders=True)
        for owner in (
            _BACKBONE,
            _TOKENIZER,
            ("keras_hub.src.models.causal_lm", "CausalLM"),
            ("keras_hub.src.models.causal_lm_preprocessor", "CausalLMPreprocessor"),
        )
    ),
]
ORBAX_SAVE = keras.callbacks.OrbaxCheckpoint, "_save_checkpoint"
#: The methods of its checkpointer that it calls.
ORBAX_WRITES = "save_checkpointables", "save_checkpointables_async"
#: By which the writers say where they wrote.
PRINT = io_utils, "print_msg"
