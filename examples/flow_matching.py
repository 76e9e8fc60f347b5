"""Flow matching in the plane: a network learns the velocity that carries noise onto two moons.

python examples/flow_matching.py        # writes flow_matching.png; needs the `plot` extra
"""

import numpy as np
from matplotlib.figure import Figure

import ruda_np as rn
from ruda_np import nn, ops, optim


def draw_moons(rng, count):
    angle, side = rng.uniform(0, np.pi, count), rng.choice([-1, 1], (count, 1))
    points = side * np.stack([1.5 * np.cos(angle) - 0.75, 1.5 * np.sin(angle) - 0.35], axis=1)
    return rng.normal(points, 0.05).astype(np.float32)


class Velocity(nn.Module):
    """Where a point is heading, given where it is and the time: 0 is data, and 1 is noise."""

    def __init__(self, width=128):
        self.layers = nn.Sequential(
            nn.Linear(3, width),
            nn.GELU(),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Linear(width, 2),
        )

    def forward(self, points, time):
        return self.layers(ops.concat([points, 4 * time[:, None] - 2], dim=1))


def sample(model, noise, steps=60):
    """Follow the velocity back from time 1 to time 0. Returns the points after each step."""
    path = [rn.tensor(noise)]
    for time in np.linspace(1, 0, steps, endpoint=False):
        velocity = model(path[-1], np.full(len(noise), time, np.float32))
        path.append(ops.flow_euler_step(path[-1], velocity, -1 / steps))
    return [points.numpy() for points in path]


def draw_picture(panels, path):
    figure = Figure(figsize=(3 * len(panels), 3), layout="constrained")
    for axes, (title, points) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.scatter(*points.T, s=3, linewidths=0, color="0.3" if title == "data" else "C0")
        axes.set(title=title, xlim=(-3, 3), ylim=(-3, 3), aspect=1, xticks=[], yticks=[])
    figure.savefig(path, dpi=120)


def main(steps=3000, picture="flow_matching.png"):
    rng = np.random.default_rng(0)
    model = Velocity()
    optimizer = optim.AdamW(model.parameters())
    schedule = optim.WarmupDecay(1e-2, steps, warmup_steps=50)

    for step in range(steps):
        clean = draw_moons(rng, 512)
        noise = rng.standard_normal(clean.shape, np.float32)
        time = rng.random(len(clean), np.float32)
        state, velocity = ops.flow_linear_match(clean, noise, time)
        with rn.Tape() as tape:
            loss = ops.mse(model(state, time), velocity)
        tape.backward(loss)
        optimizer.step(schedule(step))
        optimizer.zero_grad()
        if step % 500 == 0:
            print(f"step {step:4}  loss {loss.item():.3f}")

    path = sample(model, rng.standard_normal((2000, 2), np.float32))
    panels = {"noise": path[0], "time 0.25": path[len(path) * 3 // 4], "samples": path[-1]}
    draw_picture(panels | {"data": draw_moons(rng, 2000)}, picture)
    print(f"wrote {picture}")
    return path[-1]


if __name__ == "__main__":
    main()
