"""A sound in a report: a WAV file as Base64 text."""

import base64
import io
import wave
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator

MOST_SAMPLES = 1_500_000  # of all channels: 3 MB, or half a minute of mono at 48 kHz
HIGHEST_RATE = 384_000


def _require_wav(audio: "EncodedAudio") -> "EncodedAudio":
    try:
        decode_audio(audio)
    except (KeyError, EOFError, RuntimeError, wave.Error) as error:
        raise ValueError("not a WAV file") from error
    return audio


EncodedAudio = Annotated[dict[Literal["wav"], str], AfterValidator(_require_wav)]


def encode_audio(samples: Any, rate: float) -> EncodedAudio:
    """`samples`: an array of one or two channels, first or last. Floats go from -1 to 1. A long sound is cut off."""
    frames = np.atleast_2d(samples.squeeze())
    frames = frames.T if len(frames) <= 2 else frames
    is_known_type = frames.dtype.kind == "f" or frames.dtype == np.int16
    if frames.ndim != 2 or frames.shape[1] > 2 or not frames.size or not is_known_type:
        raise ValueError(
            f"Its samples have the shape {samples.shape} and the type {samples.dtype}. "
            "Audio has one or two channels of floats, or of 16-bit integers"
        )
    if not 1 <= rate <= HIGHEST_RATE:
        raise ValueError(f"Its rate is {rate}, but must be the samples per second, such as 16000")
    frames = frames[: MOST_SAMPLES // frames.shape[1]]
    if frames.dtype.kind == "f":
        frames = (np.nan_to_num(frames.astype(np.float32)).clip(-1, 1) * 32767).round()
    wav = io.BytesIO()
    with wave.open(wav, "wb") as writer:
        writer.setparams((frames.shape[1], 2, round(rate), len(frames), "NONE", ""))
        writer.writeframes(frames.astype(np.int16).tobytes())
    return {"wav": base64.b64encode(wav.getvalue()).decode()}


def decode_audio(audio: EncodedAudio) -> tuple[bytes, int, int, int]:
    """The WAV file, its rate, and its numbers of channels and of frames."""
    wav = base64.b64decode(audio["wav"], validate=True)
    with wave.open(io.BytesIO(wav), "rb") as reader:
        return wav, reader.getframerate(), reader.getnchannels(), reader.getnframes()
