"""Teaches distilgpt2 from Hugging Face a form of answer, by training LoRA adapters.

    pip install "keras-hub==0.34.*" "tokenizers<1" "numpy<2.6" huggingface_hub safetensors
    keras-dist launch -n 2 --checkpoint-dir runs/gpt2 distilgpt2.py

Nothing here knows of keras-dist. Stop the job with SIGTERM and run it again, and it continues. On
JAX, `--shard` gives each process half of the weights.
"""

import keras
import keras_hub

PRESET = "hf://distilbert/distilgpt2"
WORDS = """apple river horse window garden candle winter pencil doctor island bread castle
mirror forest button engine""".split()  # noqa: SIM905
HELD_OUT = ["tiger", "bottle", "mountain", "letter", "school", "butter", "planet", "chair"]


def question(word):
    return f"Q: {word}? A:"


def answered(word):
    return f"{question(word)} one {word}, please."


def show_accuracy(name):
    texts = model.generate([question(word) for word in HELD_OUT], max_length=14)
    right = [text == answered(word) for text, word in zip(texts, HELD_OUT, strict=True)]
    print(f"{name}: {sum(right) / len(right):.1%}, as in {texts[0]!r}")


keras.utils.set_random_seed(0)
model = keras_hub.models.CausalLM.from_preset(PRESET)
model.preprocessor.sequence_length = 14
model.backbone.enable_lora(rank=4)
model.compile(keras.optimizers.Adam(5e-3), sampler="greedy")
show_accuracy("Before")

model.fit([answered(word) for word in WORDS], batch_size=8, epochs=15, verbose=2)
show_accuracy("Held-out accuracy")
model.backbone.save_lora_weights("answers.lora.h5")
model.export_to_transformers("answers")

model.quantize("int8")
show_accuracy("With 8-bit weights")
