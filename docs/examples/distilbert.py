"""Fine-tunes a pretrained DistilBERT from Hugging Face to tell praise from complaint.

    pip install keras-hub==0.25.1 huggingface_hub safetensors sentencepiece
    keras-dist launch -n 2 distilbert.py

KerasHub 0.26 to 0.32 cannot be imported with Keras 3.16, hence the older release.

Nothing here knows of keras-dist. The sentences are made from patterns, and the held-out ones use
other words, so only what the model knew before can get them right.
"""

import itertools

import keras
import keras_hub
import numpy as np

PRESET = "hf://distilbert/distilbert-base-uncased"
PATTERNS = ["the {thing} was {word}", "what a {word} {thing}", "i found this {thing} {word}"]


def sentences(things, complaints, praises):
    words = [(word, 0) for word in complaints] + [(word, 1) for word in praises]
    rows = [
        (pattern.format(thing=thing, word=word), label)
        for pattern, thing, (word, label) in itertools.product(PATTERNS, things, words)
    ]
    texts, labels = zip(*(rows[i] for i in np.random.default_rng(0).permutation(len(rows))))  # noqa: B905
    return list(texts), np.array(labels)


x, y = sentences(
    ["film", "meal", "hotel", "book"],
    ["bad", "terrible", "boring", "poor", "nasty", "dull"],
    ["good", "great", "lovely", "superb", "pleasant", "brilliant"],
)
x_test, y_test = sentences(
    ["concert", "trip"], ["awful", "horrible", "dreadful"], ["wonderful", "excellent", "fantastic"]
)

keras.utils.set_random_seed(0)
preprocessor = keras_hub.models.TextClassifierPreprocessor.from_preset(PRESET, sequence_length=12)
model = keras_hub.models.TextClassifier.from_preset(
    PRESET, num_classes=2, preprocessor=preprocessor
)
model.fit(x, y, batch_size=16, epochs=3, verbose=2)
_, accuracy = model.evaluate(x_test, y_test, verbose=0)
print(f"Held-out accuracy: {accuracy:.1%}")
