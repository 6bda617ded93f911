import pytest

from tracekit.tables.arguments import read_fit_data, read_new_data


def shops(shop, price, sold=None):
    pass


@pytest.fixture
def read(tmp_path):
    """Save each content as a file, and read them for a fit or, given `fitted`, for an analysis."""

    def read(*contents, model=shops, **options):
        files = [tmp_path / f"{i}.csv" for i in range(len(contents))]
        for file, content in zip(files, contents, strict=True):
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        reader = read_new_data if "fitted" in options else read_fit_data
        return reader(model, list(map(str, files)), **options)

    return read
