"""What an expert would write by hand: the data on the device, an epoch as one compiled loop."""

import keras


def resident_epoch(model, x, y, batch_size):
    """Returns a function that trains for one epoch and waits for it."""
    model.train_on_batch(x[:batch_size], y[:batch_size])
    batches = x.reshape(-1, batch_size, *x.shape[1:]), y.reshape(-1, batch_size)
    return (on_jax if keras.backend.backend() == "jax" else on_tensorflow)(model, batches)


def on_jax(model, batches):
    import jax

    parts = model.trainable_variables, model.non_trainable_variables
    parts += model.optimizer.variables, model.metrics_variables
    state = tuple([variable.value for variable in part] for part in parts)
    batches = jax.device_put(batches)

    @jax.jit
    def epoch(state, batches):
        return jax.lax.scan(lambda s, batch: model.train_step(s, batch)[::-1], state, batches)

    return lambda: jax.block_until_ready(epoch(state, batches))


def on_tensorflow(model, batches):
    import tensorflow as tf

    x, y = map(tf.constant, batches)

    @tf.function(jit_compile=True)
    def epoch(x, y):
        for index in tf.range(len(x)):
            model.train_step((x[index], y[index]))
        return model.optimizer.iterations.value + 0

    return lambda: epoch(x, y).numpy()
