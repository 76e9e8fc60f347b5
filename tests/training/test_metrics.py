import math

import pytest

from ruda_np.training.metrics import MetricsLog, read_metrics


@pytest.mark.parametrize(
    "after", ['\n{"step": 3}\n{"step": 4}\n', '\n{"step": 3, "lo', "\n\0\0\n", "\n", ""]
)
def test_a_resume_cuts_off_the_steps_that_were_not_saved(tmp_path, after):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"step": 1}\n{"step": 2}' + after)
    log = MetricsLog(path, 2)
    log.write({"step": 3, "loss": math.nan})
    assert path.read_text() == '{"step": 1}\n{"step": 2}\n{"step": 3, "loss": null}\n'
    log.close()


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_an_editor_s_mark_and_line_ends_lose_no_step(tmp_path, end):
    path = tmp_path / "metrics.jsonl"
    lines = ['{"step": 1}', "", '{"step": 2}', '{"step": 3}']
    path.write_bytes(end.join(lines).encode("utf-8-sig"))
    assert read_metrics(path) == [{"step": 1}, {"step": 2}, {"step": 3}]
    log = MetricsLog(path, 2)
    log.write({"step": 3, "loss": 0.5})
    log.close()
    assert read_metrics(path) == [{"step": 1}, {"step": 2}, {"step": 3, "loss": 0.5}]


def test_a_bad_line_is_named(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"step": 1}\n\n[2]\n')
    with pytest.raises(ValueError, match=r"metrics\.jsonl, line 3"):
        read_metrics(path)
