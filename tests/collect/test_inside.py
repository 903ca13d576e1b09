"""What is read from a loop's source, a native frame and an installed package's metadata."""

import ast

import pytest

from hangdog.collect import versions
from hangdog.collect.source.loops import repetition
from hangdog.libraries import native
from hangdog.model.base import Frame, Repetition

OPENBLAS = "/venv/site-packages/numpy.libs/libscipy_openblas64_.so"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("while True:\n for x in self.data:\n  if x: yield x", Repetition("restarts", "self.data")),
        ("while True:\n yield from shuffled(files)", Repetition("restarts", "shuffled(files)")),
        ("while 1:\n try: yield next(it)\n except StopIteration: it = iter(loader)", Repetition("restarts", "loader")),
        ("for x in itertools.cycle(rows):\n if x: yield x", Repetition("restarts", "rows")),
        ("for x in itertools.count(5):\n yield x", None),
        ("while os.path.exists(lock_path): time.sleep(1)", Repetition("lock file", "os.path.exists(lock_path)")),
        ("while not os.path.exists(lock_path): time.sleep(1)", Repetition("file", "os.path.exists(lock_path)")),
        ("while block.exists(): time.sleep(1)", Repetition("file", "block.exists()")),
        ("while 1:\n try: os.mkdir(p); break\n except FileExistsError: sleep(1)", Repetition("lock file")),
        ("while saver.is_alive(): time.sleep(1)", Repetition("worker", "saver.is_alive()")),
        ("while not work.is_completed(): pass", Repetition("collective", "work.is_completed()")),
        ("while step < steps:\n train()\n if os.path.exists('stop'): break", None),
        ("while True:\n for x in loader: train(x)\n evaluate()", None),
    ],
)
def test_what_a_loop_repeats(source, expected):
    assert repetition(ast.parse(source).body[0]) == expected


@pytest.mark.parametrize(
    ("file", "functions", "routine"),
    [
        (OPENBLAS, ["scipy_dbdsqr_64_", "scipy_dgesdd_64_"], "dgesdd"),
        ("/lib/libmkl_core.so.2", ["mkl_lapack_zhseqr"], "zhseqr"),
        (OPENBLAS, ["dgemm_", "dgemm_kernel", "ssyrk_"], None),  # a product always ends
        ("/lib/libcodec.so", ["dgesdd_"], None),
    ],
)
def test_lapack_is_known_by_its_routines(file, functions, routine):
    assert native.lapack_routine(tuple(Frame(file, 0, each) for each in functions)) == routine


def test_a_rust_symbol_is_shown_as_its_path():
    symbol = "_RNvMs3_NtCsjpdOAJTRuNw_10rayon_core5latchNtB5_9LockLatch14wait_and_reset"
    assert native.readable(symbol) == "rayon_core::latch::LockLatch::wait_and_reset"


def test_a_package_has_the_name_and_version_of_the_distribution_that_installed_it(tmp_path):
    root = tmp_path / "site-packages"
    for folder, record in {"opencv_python-4.9.0": "cv2/cv2.so,,", "numpy-2.0.1": "", "numpy_stubs-1": ""}.items():
        (root / f"{folder}.dist-info").mkdir(parents=True)
        (root / f"{folder}.dist-info" / "RECORD").write_text(record)
    files = [f"{root}/{each}" for each in ("cv2/cv2.so", "numpy/linalg.py", "copied/in.py")]
    assert versions.of_files([*files, "/job/train.py"]) == {"cv2": "opencv-python 4.9.0", "numpy": "numpy 2.0.1"}
