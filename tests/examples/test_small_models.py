"""The single-process examples learn, even in a fraction of their steps."""

import numpy as np
import pytest
from matplotlib.image import imread
from scipy.spatial import KDTree

from examples import conv_classifier, flow_matching, sequence_task


def test_the_classifier_tells_the_shapes_apart():
    assert conv_classifier.main(steps=80) > 0.9  # guessing gives 0.25


def test_flow_matching_carries_noise_onto_both_moons(tmp_path):
    samples = flow_matching.main(steps=500, picture=tmp_path / "samples.png")
    rng = np.random.default_rng(1)
    data = flow_matching.draw_moons(rng, 2000)

    def share_near(points, others):
        return np.mean(KDTree(others).query(points)[0] < 0.1)

    assert share_near(rng.standard_normal(data.shape), data) < 0.35
    assert share_near(samples, data) > 0.6
    assert share_near(data, samples) > 0.95
    assert imread(tmp_path / "samples.png").std() > 0


@pytest.mark.parametrize("name", sequence_task.LAYERS)
def test_each_model_solves_the_sequence_task(name):
    assert sequence_task.train(name, steps=150) > 0.9  # with no memory, about 0.3 is the most
