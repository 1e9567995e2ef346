"""The parts of the stand-in backends that need no server."""

from nvidia.dali import fn, pipeline_def, types

from unspool.serving.backends.dali_inputs import external_sources


def test_this_dali_numbers_its_fields_as_we_read_them():
    @pipeline_def(batch_size=1, num_threads=1, device_id=None)
    def pipeline():
        return fn.external_source(name="a", dtype=types.INT16, ndim=3) + 1, fn.external_source(name="b")

    assert external_sources(pipeline().serialize()) == {"a": (types.INT16, 3), "b": (None, None)}
