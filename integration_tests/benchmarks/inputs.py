"""The same rows in each form that Keras takes. Each function gives `fit`'s first arguments."""

import keras


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y, size):
        super().__init__()
        self.x, self.y, self.size = x, y, size

    def __len__(self):
        return len(self.x) // self.size

    def __getitem__(self, index):
        rows = slice(index * self.size, (index + 1) * self.size)
        return self.x[rows], self.y[rows]


def tf_data(x, y, size):
    import tensorflow as tf

    return {"x": tf.data.Dataset.from_tensor_slices((x, y)).batch(size).prefetch(tf.data.AUTOTUNE)}


INPUTS = {
    "arrays": lambda x, y, size: {"x": x, "y": y, "batch_size": size},
    "tf_data": tf_data,
    "py_dataset": lambda x, y, size: {"x": Batches(x, y, size)},
    "generator": lambda x, y, size: {"x": (batch for batch in Batches(x, y, size))},
}
