"""A small Gated DeltaNet language model, fully sharded and trained with Muon.

The losses are the same on any number of ranks, up to rounding. With an argument, that many ranks
also split each layer between them.

mpirun --bind-to none -n 2 python examples/mpi/fsdp_muon.py [TENSOR_RANKS]
"""

import sys

import numpy as np

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import models, optim

TEXT = np.frombuffer(b"the quick brown fox jumps over the lazy dog. " * 20, np.uint8)
BATCH, LENGTH, STEPS = 6, 32, 30

world = dist.world()
mesh = dist.Mesh(world, tensor=int(sys.argv[1]) if sys.argv[1:] else 1)

rn.manual_seed(0)
config = models.DecoderConfig(
    hidden_size=32, intermediate_size=64, layer_types=("linear_attention", "full_attention")
)
model = models.parallelize(models.Decoder(config), mesh)
optimizer = optim.MuonAdamW(*models.muon_split(model), lr=0.03, adamw_lr_ratio=0.5)

for step in range(1, STEPS + 1):
    # Every rank draws the same global batch, and keeps its own rows.
    starts = np.random.default_rng(step).integers(len(TEXT) - LENGTH, size=(BATCH, 1))
    rows = mesh.data.rows(BATCH)
    ids = TEXT[starts[rows] + np.arange(LENGTH)]

    with rn.random_step(step, rows=rows), rn.Tape() as tape:
        loss = model(ids, labels=ids).global_mean(mesh.data)
    tape.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    if world.rank == 0 and (step == 1 or step % 10 == 0):
        print(f"step {step}: loss {loss.item():.4f}")
