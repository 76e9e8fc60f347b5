"""A student head learns a teacher's distribution, while no rank holds a whole row of logits.

mpirun --bind-to none -n 3 python examples/mpi/vocab_parallel_kl.py
"""

import numpy as np

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import losses, nn, optim

WIDTH, VOCABULARY, STEPS = 16, 1001, 60

comm = dist.world()
layout = losses.VocabParallelLossLayout.even(VOCABULARY, comm.size)

rn.manual_seed(0)
teacher = dist.vocab_parallel_head(nn.Linear(WIDTH, VOCABULARY, init_std=0.5), comm, layout)
student = dist.vocab_parallel_head(nn.Linear(WIDTH, VOCABULARY), comm, layout)
optimizer = optim.AdamW(student.parameters(), lr=0.05)
divergence = losses.KLDivLoss(log_target=True)

for step in range(1, STEPS + 1):
    # All ranks of a tensor group get the same rows, and hold the same loss.
    hidden = np.random.default_rng(step).normal(size=(64, WIDTH)).astype("float32")
    targets = losses.sharded_log_softmax(teacher(hidden), layout, comm).data

    with rn.Tape() as tape:
        terms = divergence.forward_sharded_logits_terms(student(hidden), targets, layout, comm)
        loss = terms.mean()
    tape.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    if comm.rank == 0 and (step == 1 or step % 20 == 0):
        print(f"step {step}: loss {loss.item():.4f}")
