"""The DALI pipeline behind the `normalize` model. Importing this needs only DALI and NumPy."""

from typing import Any

import nvidia.dali

from unspool.common.devices import Device, gpu_count


def serialize_normalize(device: Device) -> bytes:
    """One image file to FP32 H,W,C in 0..1."""
    dali: Any = nvidia.dali  # Its type stubs lack much of what it has.
    fn, types = dali.fn, dali.types
    # In older versions of DALI, such as the container's, only the experimental decoder gives 16-bit samples.
    has_dtype = dali.backend.GetSchema("decoders__Image").HasArgument("dtype")
    decoders = fn.decoders if has_dtype else fn.experimental.decoders

    # These are the executor settings that Triton's DALI backend imposes, whatever was serialized.
    @dali.pipeline_def(
        batch_size=1,
        num_threads=4,
        device_id=0 if device == "gpu" and gpu_count() else None,  # Each GPU instance replaces it with its own.
        exec_dynamic=False,
        prefetch_queue_depth=1,
        output_dtype=types.FLOAT,
        output_ndim=3,
    )
    def normalize() -> Any:
        file = fn.external_source(name="file", dtype=types.UINT8, ndim=1, no_copy=True)
        # A pipeline has one sample type, so the `validate` step widens 8-bit files.
        # The hardware JPEG decoder gives only 8 bits, and the memory that it and nvJPEG set aside would lie idle.
        on_gpu = {"device": "mixed", "hw_decoder_load": 0.0, "device_memory_padding": 0} if device == "gpu" else {}
        samples = decoders.image(file, output_type=types.ANY_DATA, dtype=types.UINT16, **on_gpu)
        return fn.crop_mirror_normalize(samples, dtype=types.FLOAT, std=65535.0, output_layout="HWC")

    return normalize().serialize()
