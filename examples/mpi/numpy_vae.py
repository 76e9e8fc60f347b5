"""A variational autoencoder written only in NumPy calls, fully sharded.

It learns noisy points on a circle in 16 dimensions. Kingma and Welling, arXiv:1312.6114.

mpirun --bind-to none -n 2 python examples/mpi/numpy_vae.py
"""

import numpy as np

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import nn, optim

WIDTH, HIDDEN, LATENT, BATCH, STEPS, NOISE = 16, 32, 2, 64, 200, 0.2


class Perceptron(nn.Module):
    def __init__(self, inputs, outputs):
        self.first = nn.init.normal((inputs, HIDDEN), inputs**-0.5)
        self.bias = nn.init.constant((HIDDEN,), 0.0)
        self.second = nn.init.normal((HIDDEN, outputs), 0.1 * HIDDEN**-0.5)

    def forward(self, x):
        return np.einsum("bh,ho->bo", np.tanh(np.dot(x, self.first) + self.bias), self.second)


class VAE(nn.Module):
    def __init__(self):
        self.encoder, self.decoder = Perceptron(WIDTH, 2 * LATENT), Perceptron(LATENT, WIDTH)

    def forward(self, x, noise):
        """Each row's negative evidence lower bound."""
        mean, log_variance = np.split(self.encoder(x), 2, axis=1)
        decoded = self.decoder(mean + np.exp(log_variance / 2) * noise)
        error = np.sum(np.square(decoded - x), axis=1) / (2 * NOISE**2)
        return error + np.sum(np.exp(log_variance) - log_variance + mean**2 - 1, axis=1) / 2


comm = dist.world()
model = VAE()
dist.fully_shard(model, comm, blocks=[model.encoder, model.decoder])
optimizer = optim.AdamW(model.parameters(), lr=0.003)

for step in range(1, STEPS + 1):
    # Every rank draws the same global batch, and keeps its own rows.
    rng, rows = np.random.default_rng(step), comm.rows(BATCH)
    angles = rng.uniform(0, 2 * np.pi, (BATCH, 1)) + np.arange(WIDTH)
    x = np.float32(np.sin(angles) + rng.normal(0, NOISE, (BATCH, WIDTH)))
    noise = rng.standard_normal((BATCH, LATENT), np.float32)

    with rn.Tape() as tape:
        share = np.sum(model(x[rows], noise[rows])) / BATCH  # Ranks' gradients are summed.
    tape.backward(share)
    optimizer.step()
    optimizer.zero_grad()
    if step == 1 or step % 50 == 0:
        loss = comm.all_reduce(share)
        if comm.rank == 0:
            print(f"step {step}: loss {loss:.4f}")
