from pathlib import Path

import numpy as np
import pytest

import distrl
from distrl.core.types import steps_of


@pytest.mark.parametrize("sample", ["v1/recording", "v1_counted_recording"])
def test_a_recording_of_format_1_opens_whole(sample):
    windows = next(distrl.load_recording(Path(__file__).parent / sample).batch(100).as_numpy_iterator())
    observations = steps_of(windows, windows.observation)[steps_of(windows)]
    assert observations.shape == (10, 4)
    np.testing.assert_allclose(observations[-1], [0.03363947, -0.5973431, -0.10465664, 0.5898503])
