"""Trains a variational autoencoder with a `train_step` of its own, on either backend.

The data is the UCI "Optical Recognition of Handwritten Digits" set (E. Alpaydin and C. Kaynak),
which scikit-learn ships.
"""

import dist_facade as dist
import keras
from keras import layers, ops
from sklearn.datasets import load_digits

LATENT = 8


class Vae(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential(
            [keras.Input((64,)), layers.Dense(96, "relu"), layers.Dense(2 * LATENT)]
        )
        self.decoder = keras.Sequential(
            [keras.Input((LATENT,)), layers.Dense(96, "relu"), layers.Dense(64)]
        )
        self.seeds = keras.random.SeedGenerator(0)
        self.built = True

    def call(self, images):
        """Each image's loss."""
        mean, log_variance = ops.split(self.encoder(images), 2, axis=-1)
        noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
        logits = self.decoder(mean + ops.exp(log_variance / 2) * noise)
        error = ops.sum(ops.binary_crossentropy(images, logits, from_logits=True), axis=-1)
        return error + ops.sum(mean**2 + ops.exp(log_variance) - log_variance - 1, axis=-1) / 20


class TensorFlowVae(Vae):
    def train_step(self, batch):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = self.compute_loss(*batch, self(batch[0]))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class JaxVae(Vae):
    def train_step(self, state, batch):
        import jax

        weights, others, slots, metrics = state

        def loss_of(weights):
            losses, new_others = self.stateless_call(weights, others, batch[0])
            return losses.mean(), new_others

        (loss, others), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights)
        weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
        return {"loss": loss}, (weights, others, slots, metrics)


images = (load_digits().data / 16).astype("float32")
with dist.scope() as runtime:
    keras.utils.set_random_seed(0)
    model = JaxVae() if runtime.backend == "jax" else TensorFlowVae()
    model.compile(keras.optimizers.Adam(3e-3), loss=lambda _, losses: losses[:, None])
    model.fit(images[:1500], images[:1500], batch_size=100, epochs=40, verbose=0)

latent = model.encoder.predict(images[1500:], verbose=0)[:, :LATENT]
rebuilt = ops.convert_to_numpy(ops.sigmoid(model.decoder.predict(latent, verbose=0)))
accuracy = ((rebuilt > 0.5) == (images[1500:] > 0.5)).mean()
runtime.print(runtime.report)
runtime.print(f"Held-out accuracy: {accuracy:.1%} of the pixels")
