"""Tiny nodes, written as a user would write them, so that the tape is tested apart from the ops."""

import ruda_np as rn


class Add(rn.Node):
    def forward(self, a, b):
        return a + b

    def backward(self, grad):
        return grad, grad


class Product(rn.Node):
    def forward(self, a, b):
        self.a, self.b = a, b
        return a * b

    def backward(self, grad):
        return grad * self.b, grad * self.a


class Total(rn.Node):
    def forward(self, x):
        self.shape = x.shape
        return x.sum()

    def backward(self, grad):
        return self.xp.broadcast_to(grad, self.shape)


class Pair(rn.Node):
    def forward(self, x):
        return 2 * x, 3 * x

    def backward(self, doubled, tripled):
        return 2 * doubled + 3 * tripled
