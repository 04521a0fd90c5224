"""The limits on uploaded media, which are checked from their headers, before anything is decoded."""

from io import BytesIO

from fastapi import HTTPException

from comodal.errors import import_optional

MAX_IMAGE_PIXELS = 50_000_000
MAX_AUDIO_SECONDS = 120
_MAX_AUDIO_SAMPLES = 50_000_000  # over all channels
# Some of Pillow's other formats run an outside program, such as Ghostscript.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def check_image(content: bytes) -> None:
    pillow = import_optional("PIL.Image", "media")
    too_large = HTTPException(413, f"the image has over {MAX_IMAGE_PIXELS:,} pixels; scale it down")
    try:
        with pillow.open(BytesIO(content), formats=_IMAGE_FORMATS) as image:
            pixel_count = image.width * image.height
    except pillow.DecompressionBombError as error:
        raise too_large from error
    except (OSError, ValueError) as error:
        raise HTTPException(415, f"this is not an image; send {', '.join(_IMAGE_FORMATS)}") from error
    if pixel_count > MAX_IMAGE_PIXELS:
        raise too_large


def check_audio(content: bytes) -> None:
    soundfile = import_optional("soundfile", "media")
    try:
        header = soundfile.info(BytesIO(content))
    except soundfile.SoundFileError as error:
        raise HTTPException(415, "this is not audio; send WAV, FLAC, MP3 or Ogg") from error
    if header.duration > MAX_AUDIO_SECONDS or header.frames * header.channels > _MAX_AUDIO_SAMPLES:
        raise HTTPException(
            413,
            f"the audio is over {MAX_AUDIO_SECONDS} seconds or {_MAX_AUDIO_SAMPLES:,} samples; shorten it",
        )
