"""The networks of the experiments, as a user would write them."""

from flax import linen as nn


class Perceptron(nn.Module):
    widths: tuple[int, ...] = (64, 64)
    outputs: int = 1

    @nn.compact
    def __call__(self, x):
        for width in self.widths:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.outputs)(x)


class Convolutional(nn.Module):
    """The paper's network, which is that of the CIFAR-10 example of Keras for R."""

    filters: int = 32
    width: int = 512

    @nn.compact
    def __call__(self, x, train):
        for _ in range(2):
            x = nn.relu(nn.Conv(self.filters, (3, 3), padding="SAME")(x))
            x = nn.relu(nn.Conv(self.filters, (3, 3), padding="VALID")(x))
            x = nn.Dropout(0.25, deterministic=not train)(nn.max_pool(x, (2, 2), (2, 2)))
        x = nn.relu(nn.Dense(self.width)(x.reshape(len(x), -1)))
        return nn.Dense(10)(nn.Dropout(0.5, deterministic=not train)(x))
