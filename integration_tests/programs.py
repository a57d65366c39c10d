"""Programs in the style of published Keras examples, all trained with SGD, which hides nothing.

Each returns every number that it produced. Where the backends' steps differ, there is one of each.
"""

import keras
import numpy as np
from keras import layers, ops

from .harness import ON_TENSORFLOW, Registry, fit

if ON_TENSORFLOW:
    import tensorflow as tf
else:
    import jax

PROGRAMS = Registry()
ROWS = 62  # Batches of 32 and 30.


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def ids(count, *shape, low=0, seed=0):
    return np.random.default_rng(seed).integers(low, count, shape).astype("int32")


def mlp(inputs, outputs, *middle):
    hidden = layers.Dense(8, "tanh")
    return keras.Sequential([keras.Input((inputs,)), hidden, *middle, layers.Dense(outputs)])


def sgd():
    return keras.optimizers.SGD(0.05)


def cross_entropy(labels, logits):
    return ops.mean(keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True))


class Adversarial(keras.Model):
    """Subclasses give the two losses, as functions of callable networks."""

    def __init__(self, *middle):
        super().__init__()
        self.generator = mlp(3, 6, layers.BatchNormalization(epsilon=0.1))
        self.critic = mlp(6, 1, *middle)
        self.seeds = keras.random.SeedGenerator(1)
        self.tracker = keras.metrics.Mean(name="critic_loss")
        self.built = True

    def call(self, real):
        noise = keras.random.normal((ops.shape(real)[0], 3), seed=self.seeds)
        fake = self.generator(noise, training=True)
        return self.critic_loss(real, fake), -ops.mean(self.critic(fake))

    if ON_TENSORFLOW:

        def compile(self):
            super().compile(sgd())
            self.critic_optimizer = sgd()

        def train_step(self, real):
            with tf.GradientTape() as tape:
                critic_loss = self(real)[0]
            weights = self.critic.trainable_weights
            self.critic_optimizer.apply(tape.gradient(critic_loss, weights), weights)
            with tf.GradientTape() as tape:
                generator_loss = self(real)[1]
            weights = self.generator.trainable_weights
            self.optimizer.apply(tape.gradient(generator_loss, weights), weights)
            self.tracker.update_state(critic_loss)
            return {"critic_loss": self.tracker.result(), "generator_loss": generator_loss}

    else:

        def compile(self):
            super().compile(sgd())
            self.optimizer.build(self.trainable_variables)

        def train_step(self, state, real):
            weights, others, slots, metrics = state

            def loss(weights, which):
                losses, after = self.stateless_call(weights, others, real)
                return losses[which], after

            differentiated = jax.value_and_grad(loss, has_aux=True)
            (critic_loss, after), of_critic = differentiated(weights, 0)
            (generator_loss, _), of_generator = differentiated(weights, 1)
            first = len(self.generator.trainable_variables)
            gradients = of_generator[:first] + of_critic[first:]
            weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
            logs = {"critic": critic_loss, "generator": generator_loss}
            return logs, (weights, after, slots, metrics)


class MinibatchDeviation(layers.Layer):
    """Lets a critic see how varied the batch is."""

    def call(self, x):
        return x + ops.mean(ops.sqrt(ops.var(x, axis=0) + 0.01))


@PROGRAMS.add
def gan():
    class Gan(Adversarial):
        def critic_loss(self, real, fake):
            scores = self.critic(ops.concatenate([real, fake]))
            labels = ops.concatenate([ops.ones_like(real[:, :1]), ops.zeros_like(fake[:, :1])])
            return keras.losses.BinaryCrossentropy(from_logits=True)(labels, scores)

    model = Gan(MinibatchDeviation())
    model.compile()
    return fit(model, normal(ROWS, 6))


@PROGRAMS.add
def gradient_penalty():
    class Wasserstein(Adversarial):
        def critic_loss(self, real, fake):
            share = keras.random.uniform((ops.shape(real)[0], 1), seed=self.seeds)
            between = real + share * (fake - real)
            if ON_TENSORFLOW:
                with tf.GradientTape() as tape:
                    tape.watch(between)
                    scores = self.critic(between)
                slopes = tape.gradient(scores, between)
            else:
                slopes = jax.grad(lambda x: self.critic(x).sum())(between)
            penalty = ops.mean((ops.norm(slopes, axis=1) - 1) ** 2)
            return ops.mean(self.critic(fake)) - ops.mean(self.critic(real)) + penalty

    model = Wasserstein()
    model.compile()
    return fit(model, normal(ROWS, 6))


@PROGRAMS.add
def variational_autoencoder():
    class Vae(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = mlp(6, 4), mlp(2, 6)
            self.seeds = keras.random.SeedGenerator(2)

        def call(self, x):
            mean, log_variance = ops.split(self.encoder(x), 2, axis=1)
            divergence = ops.mean(mean**2 + ops.exp(log_variance) - log_variance - 1, axis=0)
            self.add_loss(ops.sum(ops.maximum(divergence, 0.3)))  # Free bits.
            noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
            return self.decoder(mean + ops.exp(log_variance / 2) * noise)

    model, x = Vae(), normal(ROWS, 6)
    model.compile(sgd(), "mse")
    return fit(model, x, x)


@PROGRAMS.add
def vector_quantizer():
    class Codebook(layers.Layer):
        def build(self, shape):
            self.codes = self.add_weight((5, shape[-1]), "random_normal", trainable=False)

        def call(self, x, training=False):
            distances = ops.sum((x[:, None] - self.codes[None]) ** 2, axis=-1)
            chosen = ops.one_hot(ops.argmin(distances, axis=1), 5)
            nearest = ops.matmul(chosen, self.codes)
            if training:
                counts = ops.sum(chosen, axis=0)[:, None]
                centres = (ops.matmul(ops.transpose(chosen), x) + self.codes) / (counts + 1)
                self.codes.assign(0.9 * self.codes + 0.1 * ops.stop_gradient(centres))
            self.add_loss(0.25 * ops.mean((x - ops.stop_gradient(nearest)) ** 2))
            return x + ops.stop_gradient(nearest - x)

    model, x = mlp(6, 6, Codebook()), normal(ROWS, 6)
    model.compile(sgd(), "mse")
    return fit(model, x, x, validation_data=(x, x))


@PROGRAMS.add
def distillation():
    class Distiller(keras.Model):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = mlp(6, 4, layers.BatchNormalization()), mlp(6, 4)
            self.teacher.trainable = False

        def call(self, x):
            return self.student(x)

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            taught = ops.softmax(self.teacher(x, training=False) / 3)
            soft = keras.losses.KLDivergence()(taught, ops.softmax(y_pred / 3))
            return 0.3 * super().compute_loss(x, y, y_pred, sample_weight) + 9 * soft

    model = Distiller()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(sgd(), loss, metrics=[keras.metrics.SparseTopKCategoricalAccuracy(2)])
    return fit(model, normal(ROWS, 6), ids(4, ROWS), validation_split=0.2)


def in_batch_loss(first, second):
    scores = ops.matmul(ops.normalize(first), ops.transpose(ops.normalize(second))) / 0.5
    return cross_entropy(ops.arange(ops.shape(scores)[0]), scores)


@PROGRAMS.add
def contrastive():
    class SimClr(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return in_batch_loss(y_pred, self(y, training=training))

    parts = layers.Conv2D(3, 3), layers.BatchNormalization(), layers.Flatten(), layers.Dense(4)
    model, images = SimClr([keras.Input((5, 5, 1)), *parts]), normal(ROWS, 5, 5, 1)
    model.compile(sgd())
    return fit(model, images, images[:, ::-1].copy())


@PROGRAMS.add
def redundancy_reduction():
    class BarlowTwins(keras.Loss):
        def call(self, _, views):
            first, second = ops.split((views - ops.mean(views, 0)) / ops.std(views, 0), 2, axis=1)
            correlation = ops.mean(first[:, :, None] * second[:, None, :], axis=0)
            return ops.mean((correlation - ops.eye(4)) ** 2)

    encoder, views = mlp(6, 4), [keras.Input((6,)), keras.Input((6,))]
    model = keras.Model(views, ops.concatenate([encoder(view) for view in views], axis=1))
    model.compile(sgd(), BarlowTwins())
    x = normal(ROWS, 6)
    return fit(model, [x, x + normal(ROWS, 6, seed=1)], np.zeros(ROWS))


@PROGRAMS.add
def metric_learning():
    def distances(embeddings):
        return ops.sum((embeddings[:, None] - embeddings[None]) ** 2, axis=-1)

    def batch_hard_triplets(labels, embeddings):
        alike = ops.equal(labels, ops.transpose(labels))
        farthest = ops.max(ops.where(alike, distances(embeddings), 0), axis=1)
        nearest = ops.min(ops.where(alike, 9.0, distances(embeddings)), axis=1)
        return ops.softplus(farthest - nearest)

    def recall_at_one(labels, embeddings):
        others = distances(embeddings) + 9 * ops.eye(ops.shape(embeddings)[0])
        return ops.equal(labels, ops.take(labels, ops.argmin(others, axis=1), axis=0))

    model = mlp(6, 4)
    model.add(layers.UnitNormalization())
    model.compile(sgd(), batch_hard_triplets, metrics=[recall_at_one])
    return fit(model, normal(ROWS, 6), ids(4, ROWS, 1).astype("float32"))


@PROGRAMS.add
def speech_with_ctc():
    class CtcEndpoint(layers.Layer):
        def call(self, labels, logits):
            self.add_loss(keras.losses.CTC()(labels, logits))
            return logits

    sound, labels = keras.Input((6, 3)), keras.Input((2,), dtype="int32")
    logits = layers.Dense(5)(layers.GRU(4, return_sequences=True)(sound))
    model = keras.Model([sound, labels], CtcEndpoint()(labels, logits))
    model.compile(sgd())
    return fit(model, [normal(32, 6, 3), ids(5, 32, 2, low=1)], batch_size=16)


@PROGRAMS.add
def two_towers():
    class Retrieval(keras.Model):
        def __init__(self):
            super().__init__()
            self.users, self.items = layers.Embedding(9, 4), layers.Embedding(20, 4)

        def call(self, batch):
            return 20 * self.users(batch["user"]), 20 * self.items(batch["item"])

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return in_batch_loss(*y_pred)

    model, batch = Retrieval(), {"user": ids(9, ROWS), "item": ids(20, ROWS, seed=1)}
    # Clipping goes by each sparse entry, so it shows how those are grouped.
    model.compile(keras.optimizers.SGD(0.01, clipnorm=1.0))
    return fit(model, batch), model.predict(batch, verbose=0)


@PROGRAMS.add
def mixture_of_experts():
    class Experts(layers.Layer):
        def __init__(self):
            super().__init__()
            self.router = layers.Dense(3, "softmax")
            self.experts = [layers.Dense(8, "tanh") for _ in range(3)]

        def call(self, x):
            shares = self.router(x)
            self.add_loss(3 * ops.sum(ops.mean(shares, axis=0) ** 2))  # Balances the load.
            return sum(shares[:, i : i + 1] * expert(x) for i, expert in enumerate(self.experts))

    model, x = mlp(6, 1, Experts()), normal(ROWS, 6)
    model.compile(sgd(), "huber", metrics=[keras.metrics.R2Score()])
    return fit(model, x, x[:, :1] * x[:, 1:2])


class TokensAndPositions(layers.Layer):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens, self.positions = layers.Embedding(vocabulary, 8), layers.Embedding(4, 8)

    def call(self, x):
        return 20 * (self.tokens(x) + self.positions(ops.arange(ops.shape(x)[1])))


class DecoderBlock(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = layers.MultiHeadAttention(2, 4), layers.LayerNormalization()

    def call(self, x):
        return self.norm(x + self.attention(x, x, use_causal_mask=True))


@PROGRAMS.add
def language_model():
    parts = TokensAndPositions(300), DecoderBlock(), layers.Dense(300)
    model, text = keras.Sequential([keras.Input((4,), dtype="int32"), *parts]), ids(300, ROWS, 5)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=7)
    model.compile(keras.optimizers.SGD(0.05, global_clipnorm=0.1), loss, metrics=["accuracy"])
    return fit(model, text[:, :-1], text[:, 1:])
