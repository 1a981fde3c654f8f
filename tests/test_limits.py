"""Input past a limit of docs/reference/limits.md is refused under a cap on memory and CPU time.

Run as a script, this file imports the package once and forks for each command that it is given.
"""

import gzip
import io
import json
import os
import resource
import struct
import subprocess
import sys
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

LINE, EMPTY = "a line is longer than the limit", "more empty lines than the limit of 2,000,000"
QUOTE = "line 3: a quote is never closed, or a cell is longer than the limit of 131,072"
PARQUET, COLUMNS = "'a' is past the limit of 32 MiB for a cell", "more columns than the limit"
INIT, CHECK = "init f --target y", "check j.toml --set "
STORE = CHECK + "data.format=textfile --set data.shape="
ARRAYS = CHECK + 'data.train={x="f",y="f"}'
TABLE = b"a,y\n1,0\n2,1\n"
JOB = """
data.train = "f"
model = { layers = [{ type = "linear", units = 2 }], loss = "cross_entropy" }
train = { steps = 1, batch = 1 }
updater.type = "sgd"
"""


def endless(start, repeated):
    """A gzip file of 4 GiB."""
    return gzip.compress(start) + gzip.compress(repeated * (2**22 // len(repeated))) * 1024


def parquet(long, rows, **options):
    table = pa.table({"a": [*map(str, range(rows - 1)), "x" * long], "y": np.arange(rows)})
    out = io.BytesIO()
    pyarrow.parquet.write_table(table, out, compression="zstd", **options)
    return out.getvalue()


def npy(shape):
    out = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(out, header)
    return out.getvalue()


def png(side):
    chunks = b"IHDR" + struct.pack(">IIB4x", side, side, 8), b"IDAT"
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def numbered(line, count):
    return b"".join(line % i for i in range(count))


# What makes the file, the command, and the message.
CASES = {
    "job": (lambda: b"#" * 2**21, "check f", "over 1 MiB"),
    "key": (lambda: b"a." * 30_000 + b"a = 1", "check f", "deeper than the limit"),
    "lists": (lambda: b"a = " + b"[" * 300 + b"]" * 300, "check f", "deeper than the limit"),
    "set": (bytes, CHECK + "a." * 30_000 + "a=1", "deeper than the limit"),
    "csv line": (lambda: endless(b"a,y\n", b"1"), INIT, LINE),
    "json line": (lambda: endless(b'{"y": ', b"1"), INIT, LINE),
    "libsvm line": (lambda: endless(b"1 1:2\n", b"1"), "init f", LINE),
    "csv empty": (lambda: endless(TABLE, b"\n"), INIT, EMPTY),
    "json empty": (lambda: endless(b'{"a": 1, "y": 1}', b"\n"), INIT, EMPTY),
    "sequences empty": (lambda: endless(b'{"x": [1], "y": 1}', b"\n"), "init f", EMPTY),
    "libsvm empty": (lambda: endless(b"1 1:2", b"\n"), "init f", EMPTY),
    "store empty": (lambda: endless(b"1,2", b"\n"), STORE + "[1]", EMPTY),
    "open quote": (lambda: b'a,y\n1,0\n"' + b"2,1\n" * 30_000, INIT, QUOTE),
    "quoted lines": (lambda: endless(b'a,y\n1,0\n"', b'p""q""r\n'), INIT, QUOTE),
    "parquet cell": (lambda: parquet(2**25 + 1, 2), INIT, PARQUET),
    "parquet page": (lambda: parquet(2**27, 50_000, use_dictionary=False), INIT, PARQUET),
    "columns": (lambda: b"1," * 2_000_000, "init f --target 0", COLUMNS),
    "spaced columns": (lambda: b"10 " * 10_000_000, "init f --target 0", COLUMNS),
    "json keys": (lambda: numbered(b'{"k%d": 1}\n', 20_000), INIT, "limit of 100,000,000 cells"),
    "classes": (
        lambda: b"a,y\n" + numbered(b"0,c%d\n", 1_000_001),
        "check j.toml",
        "over 1,000,000 different values",
    ),
    "libsvm index": (lambda: b"1 1000000000:2\n", "init f", "from 0 to 999,999,999"),
    "text line": (lambda: endless(b"", b"1"), "init f --task text", LINE),
    "text": (lambda: endless(b"", b"a\n"), "init f --task text", "over 16,777,216 characters"),
    "store line": (lambda: endless(b"", b"1"), STORE + "[784]", "far too long for data.shape"),
    "store digits": (lambda: b"1" * 50_000 + b"x\n1\n", STORE + "[784]", "line 2: has 1 cell"),
    "axes": (lambda: npy((1,) * 33), ARRAYS, "1 to 32 axes"),
    "array": (lambda: endless(npy((2**29,)), b"\0"), ARRAYS, "bytes of memory"),
    "picture": (lambda: png(14_000), "init pictures", "the picture is too large"),
    "resize": (bytes, CHECK + "data.resize=16385", "at most 16384"),
    "steps": (lambda: TABLE, CHECK + f"train.steps={2**32 + 1}", "4,294,967,296 at most"),
    **{
        key: (bytes, CHECK + f"{key}=4097", "at most 4096")
        for key in ("cluster.workers", "cluster.servers", "cluster.threads", "train.groups")
    },
}


def serve():
    import singa_py.data.formats.tables.doubtful
    import singa_py.job.tools.starter  # noqa: F401
    from singa_py.launch.cli.commands import main

    for request in sys.stdin:
        folder, sys.argv[1:], memory = json.loads(request)
        if not (child := os.fork()):
            os.chdir(folder)
            os.environ["SLURM_MEM_PER_NODE"] = memory
            for stream in 1, 2:
                os.dup2(os.open("said", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
            resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
            resource.setrlimit(resource.RLIMIT_DATA, (500 << 20, 500 << 20))
            try:
                main()
            except SystemExit as end:
                os._exit(end.code or 0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


@pytest.fixture(scope="module")
def capped():
    """Runs a command in a folder, and returns its exit status and output."""
    env = os.environ | {
        "OPENBLAS_NUM_THREADS": "1",  # each thread's stack counts as data
        "ARROW_DEFAULT_MEMORY_POOL": "system",  # the others reserve a GiB
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-P", __file__], env=env, text=True, **pipes) as server:

        def run(folder, command, megabytes=1024):
            request = json.dumps([str(folder), command.split(), str(megabytes)])
            print(request, file=server.stdin, flush=True)
            return int(server.stdout.readline()), (folder / "said").read_text()

        yield run


@pytest.mark.parametrize("case", CASES)
def test_a_quick_refusal(tmp_path, capped, case):
    make, command, message = CASES[case]
    name = "pictures/a/f.png" if case == "picture" else "f"
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(make())
    (tmp_path / "j.toml").write_text(JOB)
    status, said = capped(tmp_path, command, 64 if case == "text" else 1024)
    assert status == 2, said
    assert message in said


def test_a_long_parquet_cell_that_recurs_is_read_a_few_rows_at_a_time(tmp_path, capped):
    repeated = pa.DictionaryArray.from_arrays(np.zeros(600, np.int32), ["x" * 2**20])
    table = pa.table({"long": repeated, "a": np.arange(600) % 7, "y": np.arange(600) % 2})
    pyarrow.parquet.write_table(table, tmp_path / "f", store_schema=False)
    (tmp_path / "j.toml").write_text(JOB)
    status, said = capped(tmp_path, CHECK + "data.columns.long=ignore")
    assert status == 0, said


if __name__ == "__main__":
    serve()
