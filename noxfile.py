"""`nox` runs the tests; `nox -l` lists the longer sessions too."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"

ROOT = Path(__file__).parent
PACKAGES = {"jax": "dist-jax", "tensorflow": "dist-tf"}
EXTRAS = {"jax": "jax", "tensorflow": "tf"}
EXAMPLE = ROOT / "docs" / "examples" / "digits.py"
PARITY_SUITE = ["-k", "test_parity or test_ranks or test_replicas or when_sharded"]
# Tests for other releases: the short form, and a sample of each kind. `-- -k ""` runs them all.
SHORT_FORM = ["batch_norm_short", "upgrade.py"]
SAMPLE = [
    *SHORT_FORM,
    *(
        "one_left_over",
        "several_inputs",
        "on_batch_methods",
        "regularizers",
        "save_load_and_continue",
        "gan",
    ),
    *("when_sharded", "each_row_is_seen_once", "another_topology", "each_format", "keras_contract"),
    "cheapest_way",
]
# Processes, and pytest's options. What does not depend on the topology runs on `cpu` alone.
TOPOLOGIES = {
    "cpu": (1, ["--num-devices=1"]),
    "4cpu": (1, ["--num-devices=4", "-m", "not fresh_process and not one_topology"]),
    "2proc": (2, ["--num-devices=1", "--own-rows", *PARITY_SUITE]),
    "3proc": (3, ["--num-devices=1", *PARITY_SUITE]),
    "8proc": (8, ["--num-devices=1", "-k", "batch_norm_short or off_the_control_connection"]),
    "2x2": (2, ["--num-devices=2", "--own-rows", *PARITY_SUITE]),
    "gpu": (1, ["--device=gpu"]),
    "tpu": (1, ["--device=tpu"]),
}
# What `short` leaves to `tests`. TensorFlow starts slowly, so JAX alone runs what both do alike.
LONG = [
    *("test_chaos", "a_deep_check", "under_mpirun", "test_outputs_and_gradients"),
    *("may_differ_between_replicas", "lstm_avoids_cudnn", "digits_end_within"),
]
LONG_ON_TENSORFLOW = [
    *("test_identity", "test_signals", "test_example", "on_two_hosts", "launcher_restarts"),
    *("test_commands", "a_failure_ends_the_job", "a_seeded_script_repeats"),
    *("same_numbers_under_the_launcher", "parameter_servers_resume", "any_model_rows"),
    *("started_by_hand", "test_resumed_state", "a_saved_model_loads"),
    *("stops_in_steps", "a_plain_script", "several_fits", "test_schedules", "of_a_file"),
    "recomputed-10",
]
WORKERS = ["--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]
nox.options.sessions = [
    *("lint", "docs", "common", "short", "ranks", "oldest_short"),
    *("install(jax-pip-git)", "install(tensorflow-uv-wheels)"),
    *(f"tests({backend}-{device})" for backend in PACKAGES for device in ("gpu", "tpu")),
]
nox.options.error_on_missing_interpreters = True
# From Colab's package lists of 2026: the frameworks, and what they or we depend on.
COLAB = """
keras==3.13.2 keras-hub==0.26.0 jax==0.7.2 tensorflow==2.20.0 numpy==2.0.2 absl-py==1.4.0
click==8.3.1 filelock==3.20.3 fsspec==2025.3.0 h5py==3.15.1 ml-dtypes==0.5.4 nvidia-ml-py==13.590.48
packaging==26.0 pandas==2.2.2 platformdirs==4.5.1 protobuf==5.29.5 psutil==5.9.5 rich==13.9.4
scipy==1.16.3 tensorstore==0.1.80 wrapt==2.1.0 grain==0.2.15 scikit-learn==1.6.1
""".split()  # noqa: SIM905
SAGEMAKER = ["keras==3.15.1", "tensorflow-cpu==2.21.0", "numpy>=2.1,<2.5", "psutil", "scipy"]
HUB = ["keras-hub==0.34.1", "tokenizers<1", "numpy<2.6", "huggingface_hub", "safetensors"]
OLDEST_PYTHON = "3.11"
# tensorflow-cpu is the build on Kaggle's TPU image, and a much smaller download.
OLDEST = {"jax": "jax==0.7.2", "tensorflow": "tensorflow-cpu==2.20.0"}
ACCELERATOR_BUILDS = {
    ("jax", "gpu"): "jax[cuda12]",
    ("jax", "tpu"): "jax[tpu]",
    ("tensorflow", "gpu"): "tensorflow[and-cuda]",
}
each_backend = nox.parametrize("backend", list(PACKAGES), ids=list(PACKAGES))


def sync(session, *groups, backend=None, location=None):
    """Installs locked versions: dist-common and the facade, one backend at most, and `groups`."""
    python = sys.executable if location else session.virtualenv.location
    groups += ("orbax",) * (backend == "jax" and "integration" in groups)
    session.run_install(
        *["uv", "sync", "--frozen", "--quiet", f"--python={python}", "--package=dist-facade"],
        *[f"--extra={EXTRAS[backend]}"] if backend else [],
        *[f"--group={name}" for name in groups],
        env={"UV_PROJECT_ENVIRONMENT": str(location or session.virtualenv.location)},
    )
    set_environment(session, backend)


def set_environment(session, backend):
    # Without stored bytecode, each of the tests' many processes would compile the framework anew.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    if backend:
        session.env["KERAS_BACKEND"] = backend


def distributions(backend):
    return ["dist-common", PACKAGES[backend], "dist-facade"]


def wheels(session, backend, with_framework=True):
    folder = Path(session.create_tmp()).resolve()
    session.run("uv", "build", "--quiet", "--all-packages", "--wheel", f"--out-dir={folder}")
    common, own, facade = (
        str(*folder.glob(f"{name.replace('-', '_')}-*.whl")) for name in distributions(backend)
    )
    return [common, own + "[tensorflow]" * (with_framework and backend == "tensorflow"), facade]


def group(name):
    return nox.project.dependency_groups(nox.project.load_toml(ROOT / "pyproject.toml"), name)


def any_of(names):
    return f"({' or '.join(names)})"


def on_ranks(processes):
    return ["python", "-m", "integration_tests.ranks", str(processes)]


def assert_absent(session, *modules):
    code = f"import importlib.util as u; assert not [m for m in {modules} if u.find_spec(m)]"
    session.run("python", "-c", code)


def use_hardware(session, backend, device):
    """Skips where the hardware is absent, unless the session was asked for by name."""
    code = "import dist_facade as d; h = d.detect().hardware; print(bool(h.gpus), bool(h.tpu))"
    found = dict(zip(("gpu", "tpu"), session.run("python", "-c", code, silent=True).split()))  # noqa: B905
    if found[device] != "True":
        by_name = any(device in argument for argument in sys.argv[1:])
        (session.error if by_name else session.skip)(f"this machine has no {device.upper()}")
    sync(session, "integration", backend=backend)
    if build := ACCELERATOR_BUILDS.get((backend, device)):
        session.install(build)


@nox.session
def lint(session):
    """ruff on all code; strict mypy and the import layers on the source."""
    sync(session, "lint", backend="jax")
    session.run("uv", "lock", "--check", "--quiet")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    # It reads dist-tf without importing it, so TensorFlow need not be installed.
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": "packages/dist-tf/src"})


@nox.session
def docs(session):
    """The manual as a site, in .nox/site. A broken link fails it."""
    sync(session, "docs")
    session.run("mkdocs", "build", *session.posargs)


@nox.session
def common(session):
    """dist-common and the facade, with no framework installed."""
    sync(session, "unit", "stores")
    assert_absent(session, "jax", "tensorflow")
    packages = "packages/dist-common", "packages/dist-facade"
    session.run("pytest", *packages, *WORKERS, *session.posargs)


@nox.session
@each_backend
def short(session, backend):
    """Most of the integration suite, each test on 1 device or on 4."""
    sync(session, "integration", backend=backend)
    assert_absent(session, *set(PACKAGES) - {backend})
    session.run("pytest", f"packages/{PACKAGES[backend]}")
    left_out = LONG + LONG_ON_TENSORFLOW * (backend == "tensorflow")
    sample = any_of(SAMPLE)
    on_one = f"not test_parity or {sample}" if backend == "jax" else "test_"
    on_four = "test_parity" if backend == "jax" else f"test_parity and {sample}"
    on_four += " or several_devices or test_replicas"
    for topology, wanted in {"cpu": on_one, "4cpu": on_four}.items():
        chosen = ["-k", f"({wanted}) and not {any_of(left_out)}", *TOPOLOGIES[topology][1]]
        session.run("pytest", "integration_tests", *WORKERS, *chosen, *session.posargs)


@nox.session
@nox.parametrize(
    ("backend", "topology"),
    [nox.param(b, t, id=f"{b}-{t}") for b in PACKAGES for t in TOPOLOGIES],
)
def tests(session, backend, topology):
    """The integration suite on one backend and topology."""
    if topology in ("gpu", "tpu"):
        sync(session)
        use_hardware(session, backend, topology)
        workers = []
    else:
        sync(session, "integration", backend=backend)
        workers = WORKERS
    assert_absent(session, *set(PACKAGES) - {backend})
    if topology == "cpu" and not session.posargs:
        session.run("pytest", f"packages/{PACKAGES[backend]}")
    processes, options = TOPOLOGIES[topology]
    pytest = ["pytest", *workers] if processes == 1 else on_ranks(processes)
    session.run(*pytest, "integration_tests", *options, *session.posargs)


@nox.session
@each_backend
def ranks(session, backend):
    """The short form of the suite on two processes."""
    sync(session, "integration", backend=backend)
    cases = "test_ranks or test_replicas or batch_norm_short or one_left_over or on_batch_methods"
    if backend == "tensorflow":
        left_out = ["test_ranks_calls", "test_ranks_shares", "share_of_a_batch", "of_a_file"]
        cases = f"({cases}) and not {any_of(left_out)}"
    session.run(*on_ranks(2), "integration_tests", "-k", cases, *session.posargs)


@nox.session
@each_backend
def reruns(session, backend):
    """Every edit of a script on a used folder, every kind of state, and killed searches."""
    sync(session, "integration", backend=backend)
    session.install("keras-tuner>=1.4.8", "optuna>=4", "six")  # KerasTuner forgets the last.
    files = ["long_reruns.py", "test_identity.py", "test_resumed_state.py", "sweep_stalls.py"]
    options = ["--exhaustive", "--num-devices=1", "--numprocesses=auto", *session.posargs]
    session.run("pytest", *(f"integration_tests/{file}" for file in files), *options)


@nox.session
@each_backend
def engines(session, backend):
    """Real Ray Train, torchrun and SLURM. It needs root, and Debian's slurm-wlm."""
    sync(session, "integration", backend=backend)
    session.install("ray[train]>=2.61", "torch>=2.13")
    # SLURM resolves no name on a host whose only address is 127.0.0.1.
    script = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec pytest "$@"'
    cut_off = ["unshare", "--net", "sh", "-c", script, "pytest"]
    options = {"env": {"RAY_USAGE_STATS_ENABLED": "0"}, "external": True}
    session.run(*cut_off, "integration_tests/engines.py", *session.posargs, **options)


@nox.session
@each_backend
def stores(session, backend):
    """Checkpoints on S3 and GCS servers on loopback, with kills and outages."""
    sync(session, "integration", "stores", backend=backend)
    session.run("pytest", "integration_tests/test_object_stores.py", *session.posargs)


@nox.session(reuse_venv=False)
@nox.parametrize(
    ("backend", "installer", "source"),
    [
        nox.param(backend, installer, source, id=f"{backend}-{installer}-{source}")
        for backend, installer, source in [
            ("jax", "pip", "wheels"),
            ("jax", "pip", "git"),
            ("jax", "uv", "git"),
            ("tensorflow", "uv", "wheels"),
        ]
    ],
)
def install(session, backend, installer, source):
    """Installs as the README says, and runs the example outside the checkout."""
    scratch = Path(session.create_tmp()).resolve()
    if source == "wheels":
        wanted = wheels(session, backend)
    else:
        # A repository of the working tree, so that uncommitted changes are tested too.
        shutil.copytree(ROOT / "packages", scratch / "repository" / "packages")
        shutil.copy(ROOT / "pyproject.toml", scratch / "repository")
        git = ["git", "-C", scratch / "repository", "-c", "user.name=nox", "-c", "user.email=nox"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Snapshot"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        url = f"git+file://localhost{scratch}/repository#subdirectory=packages"
        wanted = [f"{name} @ {url}/{name}" for name in distributions(backend)]
        if installer == "uv":
            wanted = [f"dist-facade[{EXTRAS[backend]}] @ {url}/dist-facade"]
    if installer == "pip":
        session.install("pip")
        session.run("python", "-m", "pip", "install", "-q", "--no-compile", *wanted, "scikit-learn")
    else:
        session.install(*wanted, "scikit-learn")
    assert_absent(session, *set(PACKAGES) - {backend})
    with session.chdir(scratch):
        env = {"KERAS_BACKEND": None, "KERAS_DIST_CACHE_DIR": str(scratch)}
        session.run("keras-dist", "doctor", "--device=cpu", env=env)
        output = session.run("python", shutil.copy(EXAMPLE, scratch), env=env, silent=True)
    if float(output.split("Held-out accuracy: ")[1].split("%")[0]) < 95:
        session.error(output)


@nox.session
@each_backend
def example(session, backend):
    """Trains a convnet on the digits."""
    sync(session, "example", backend=backend)
    session.run("python", EXAMPLE, *session.posargs)


@nox.session(reuse_venv=False)
@each_backend
def examples(session, backend):
    """The other examples, from installed wheels. One downloads a model from Hugging Face."""
    session.install(*wheels(session, backend), *group("examples"), *HUB)
    set_environment(session, backend)
    session.run("pytest", "integration_tests/examples.py", *session.posargs)


@nox.session(reuse_venv=False)
@each_backend
def hub(session, backend):
    """KerasHub's current release, from installed wheels. It downloads distilgpt2."""
    session.install(*wheels(session, backend), *group("unit"), *HUB)
    set_environment(session, backend)
    session.run("pytest", "integration_tests/keras_hub_tests.py", *session.posargs)


def frozen(session):
    listing = session.run("uv", "pip", "freeze", "--quiet", silent=True, log=False)
    return set(listing.splitlines())


def install_beside(session, backend, *present):
    """Installs `present`, then keras-dist with pip and again with uv. Neither may change any."""
    session.install("pip", *present)
    before, ours = frozen(session), wheels(session, backend, with_framework=False)
    for installer in (["python", "-m", "pip"], ["uv", "pip"]):
        if added := frozen(session) - before:
            session.run("uv", "pip", "uninstall", "-q", *(re.split("[ =]", a)[0] for a in added))
        session.run(*installer, "install", "-q", *ours)
        after = frozen(session)
        frameworks = {line for line in after - before if re.match("keras|jax|tensorflow", line)}
        if changed := (before - after) | frameworks:
            session.error(f"The install replaced or added {sorted(changed)}")
    set_environment(session, backend)
    session.run("keras-dist", "doctor", "--device=cpu")


def try_releases(session, backend, *present, short=False):
    """The install check, parity on 4 devices and 2 processes, and a resume on the locked set."""
    install_beside(session, backend, *present)
    pins = Path(session.create_tmp(), "pins.txt")
    pins.write_text("\n".join(frozen(session)))
    session.install(f"--constraint={pins}", *group("unit" if short else "integration"))
    locked = Path(session.virtualenv.location).with_name(f"short-{backend}")
    sync(session, "integration", backend=backend, location=locked)
    session.env["LOCKED_PYTHON"] = str(locked / "bin" / "python")
    chosen = ["-k", any_of(SHORT_FORM if short else SAMPLE), *session.posargs]
    kinds = ["parity"] if short else ["parity", "replicas", "ranks", "sharding"]
    parity = [f"integration_tests/test_{kind}.py" for kind in kinds]
    others = ["upgrade.py"] + ["test_resume.py", "test_keras_contract.py", "test_memory.py"] * (
        not short
    )
    others = [f"integration_tests/{file}" for file in others]
    session.run("pytest", *parity, *others, "--num-devices=4", *chosen)
    session.run(*on_ranks(2), *parity, "--num-devices=1", *chosen)


def oldest_releases(backend):
    """Options for uv: the oldest release of each dependency, and the first Keras of an image."""
    files = [ROOT / "packages" / name / "pyproject.toml" for name in distributions(backend)]
    needed = [d for file in files for d in nox.project.load_toml(file)["project"]["dependencies"]]
    # Only what is named in the command counts as direct.
    direct = [d for d in needed if not d.startswith("dist-")]
    return ["--resolution=lowest-direct", "pip>=24", "keras==3.13.2", OLDEST[backend], *direct]


@nox.session(python=OLDEST_PYTHON, reuse_venv=False)
@each_backend
def oldest_short(session, backend):
    """The short form of `oldest`."""
    try_releases(session, backend, *oldest_releases(backend), short=True)


@nox.session(python=OLDEST_PYTHON, reuse_venv=False)
@each_backend
def oldest(session, backend):
    """Installing, parity and resuming on the oldest releases, and dist-common's tests."""
    try_releases(session, backend, *oldest_releases(backend))
    session.run("pytest", "packages/dist-common", "packages/dist-facade/tests/test_doctor.py")


@nox.session(python="3.12", reuse_venv=False)
@each_backend
def colab(session, backend):
    """The same on the releases of Colab and Kaggle, which hold both frameworks."""
    try_releases(session, backend, *COLAB)


@nox.session(python="3.12", reuse_venv=False)
def sagemaker(session):
    """The same on the releases of SageMaker's CPU image."""
    try_releases(session, "tensorflow", *SAGEMAKER)


@nox.session(reuse_venv=False)
@each_backend
def newest(session, backend):
    """The same on today's newest releases, which the lock may not have yet."""
    try_releases(session, backend, "keras", backend)


@nox.session(python=OLDEST_PYTHON, reuse_venv=False)
def tensorflow_tpu(session):
    """The install check alone, since that build looks for a TPU as it is imported."""
    install_beside(session, "tensorflow", "--no-deps", "tensorflow-tpu==2.20.0", "keras==3.13.2")


@nox.session
@each_backend
def parity(session, backend):
    """The parity suite on 1, 2, 3, 4 and 8 virtual devices. Add `-- --recipe=fused`, say."""
    sync(session, "integration", backend=backend)
    for count in (1, 2, 3, 4, 8):
        options = [*PARITY_SUITE, f"--num-devices={count}", "--numprocesses=auto"]
        session.run("pytest", "integration_tests", *options, *session.posargs)


@nox.session
@each_backend
def ways(session, backend):
    """The parity suite in each way of saving memory, on 2 virtual devices."""
    sync(session, "integration", backend=backend)
    for way in ("pieces", "recomputed", "both", *["spread"] * (backend == "jax")):
        options = [f"--way={way}", "--num-devices=2", *WORKERS, *session.posargs]
        session.run("pytest", "integration_tests/test_parity.py", *options)


@nox.session
@each_backend
def memory(session, backend):
    """How much larger a batch fits in the memory that stock Keras takes."""
    sync(session, backend=backend)
    session.run("python", "-m", "integration_tests.benchmarks.memory", *session.posargs)


@nox.session
@each_backend
def accelerators(session, backend):
    """The code paths of GPUs and TPUs, on virtual CPUs."""
    sync(session, "integration", backend=backend)
    if backend == "jax":
        files = [f"integration_tests/test_{name}.py" for name in ("platforms", "jobs", "commands")]
        cases = ["-k", "test_platforms or tpu_pod or gpu_hosts or deep_check", "--exhaustive"]
        session.run("pytest", *files, *cases, "--num-devices=8", *WORKERS, *session.posargs)
        return
    own = ["integration_tests/test_collectives.py", "--exhaustive"]
    suite = [*own, "integration_tests/test_parity.py", "integration_tests/test_replicas.py"]
    shared = ["-m", "not fresh_process", *session.posargs]
    on_four = ["--num-devices=4", "--numprocesses=auto"]
    session.run("pytest", *suite, *on_four, "--collectives=gpu", *session.posargs)
    session.run("pytest", *own, *on_four, "--collectives=tpu", *shared)
    session.run(*on_ranks(2), *own, "--num-devices=2", "--collectives=gpu", *shared)


@nox.session
@each_backend
def launched(session, backend):
    """The whole parity suite as a plain script under the launcher, with tuning forced."""
    sync(session, "integration", backend=backend)
    options = ["--programs=all", "--examples=12", *session.posargs]
    session.run("pytest", "integration_tests/test_launched.py", *options)


@nox.session
@each_backend
def sweep(session, backend):
    """The long property test, and every built-in layer in 16 bits."""
    sync(session, "integration", backend=backend)
    options = ["--num-devices=8", "--examples=40", "--numprocesses=auto", *session.posargs]
    tests = ["test_parity.py::test_any_model_rows_batch_size_and_device_count", "sweep_layers.py"]
    session.run("pytest", *[f"integration_tests/{test}" for test in tests], *options)


@nox.session
@each_backend
def bench(session, backend):
    """The product against stock and hand-tuned Keras, side by side."""
    sync(session, backend=backend)
    session.run("python", "-m", "integration_tests.benchmarks.speed", *session.posargs)


@nox.session
@each_backend
def scaling(session, backend):
    """Two ranks against one, beside stock Keras and PyTorch DDP."""
    sync(session, backend=backend)
    session.install("torch>=2.13")
    session.run("python", "-m", "integration_tests.benchmarks.scaling", *session.posargs)
    session.run("python", "-m", "integration_tests.benchmarks.growth")


@nox.session
@each_backend
def parity_table(session, backend):
    """Which ordinary programs stock Keras gets right on 4 devices, and which the product does."""
    sync(session, backend=backend)
    session.run("python", "-m", "integration_tests.benchmarks.parity_table")


@nox.session
@each_backend
def whole_script(session, backend):
    """Whole scripts against stock Keras: time, tuning included, and memory."""
    sync(session, backend=backend)
    session.run("python", "-m", "integration_tests.benchmarks.whole_script", *session.posargs)


@nox.session
@each_backend
def overheads(session, backend):
    """What the product costs: per call, for measuring, for saving, to start, and with hooks."""
    sync(session, backend=backend)
    session.run("python", "-m", "integration_tests.benchmarks.overheads", *session.posargs)
    session.run("python", "-m", "integration_tests.benchmarks.hooks")


@nox.session
@nox.parametrize(
    ("backend", "options"),
    [
        nox.param("jax", ["--faults=50"], id="jax"),
        nox.param("tensorflow", ["--faults=50"], id="tensorflow"),
        nox.param("jax", ["--faults=16", "--shard"], id="jax-sharded"),
        nox.param("jax", ["--faults=16", "--shard", "--storage=s3"], id="jax-sharded-s3"),
        nox.param("tensorflow", ["--faults=16", "--storage=s3"], id="tensorflow-s3"),
    ],
)
def chaos(session, backend, options):
    """Seeded faults in a two-process job, each followed by a resume."""
    sync(session, "integration", "stores", backend=backend)
    session.run("pytest", "integration_tests/test_chaos.py", "-s", *options, *session.posargs)
