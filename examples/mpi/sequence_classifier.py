"""A fully sharded transformer that finds the most frequent digit of a padded sequence.

mpirun --bind-to none -n 2 python examples/mpi/sequence_classifier.py
"""

import numpy as np

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import losses, nn, optim

DIGITS, LENGTH, WIDTH, BATCH, STEPS = 4, 12, 32, 50, 60


class Classifier(nn.Module):
    def __init__(self):
        tokens, positions = nn.Embedding(DIGITS, WIDTH), nn.Embedding(LENGTH, WIDTH, init_std=0.1)
        self.embeddings = nn.TransformerEmbeddings(tokens, positions, dropout=0.05)
        self.layers = nn.ModuleList(nn.Attention(WIDTH, 2, causal=False) for _ in range(2))
        self.head = nn.TransformerHead(WIDTH, DIGITS, norm=nn.RMSNorm(WIDTH))

    def forward(self, ids, visible):
        x = self.embeddings(ids, np.broadcast_to(np.arange(LENGTH), ids.shape))
        for layer in self.layers:
            x = x + layer(x, key_mask=visible)
        return self.head.forward_sequence(x, visible, pooling="mean")


def draw_batch(rng):
    ids = rng.integers(DIGITS, size=(BATCH, LENGTH))
    visible = np.arange(LENGTH) < rng.integers(LENGTH + 1, size=(BATCH, 1))
    counts = (visible[..., None] & (ids[..., None] == np.arange(DIGITS))).sum(axis=1)
    return ids, visible, counts.argmax(axis=1)


comm = dist.world()
rn.manual_seed(0)
model = dist.fully_shard(Classifier(), comm)
optimizer = optim.AdamW(model.parameters(), lr=0.005)

for step in range(1, STEPS + 1):
    rows = comm.rows(BATCH)
    ids, visible, labels = (array[rows] for array in draw_batch(np.random.default_rng(step)))

    with rn.random_step(step, rows=rows), rn.Tape() as tape:
        logits, valid_rows, _ = model(ids, visible)
        # An empty sequence has no answer, so it counts neither in the sum nor in its divisor.
        loss = losses.CrossEntropyLoss().forward_terms(logits, labels, valid_rows).global_mean(comm)
    tape.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    if comm.rank == 0 and (step == 1 or step % 20 == 0):
        print(f"step {step}: loss {loss.item():.4f}")
