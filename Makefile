# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
TORCH ?= torch==2.13.0
PINS ?=

.PHONY: demo test test-slow test-frameworks test-ray compare-lerobot compare-tfds
.PHONY: bench bench-lerobot bench-ray bench-tf clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py $(if $(FILE),"$$FILE")

test: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/pytest -q -m "not slow"

test-slow: .venv/ready
	.venv/bin/pytest -q -m slow

test-frameworks: .venv-frameworks/ready
	.venv-frameworks/bin/pytest -q tests/integrations

# Ray reaches outside the machine by default, so it runs in a network namespace with only loopback.
test-ray: .venv-ray/ready
	.venv-ray/bin/python -m benchmarks.local_ray .venv-ray/bin/pytest -q tests/integrations/ray

# lerobot needs Python 3.12 or later, and TensorFlow 2.15 needs 3.10 or 3.11. Choose with PYTHON=.
compare-lerobot: .venv-lerobot/ready
	.venv-lerobot/bin/pytest -q tests/peers/compare_lerobot.py

compare-tfds: .venv-tfds/ready
	.venv-tfds/bin/pytest -q --noconftest tests/peers/compare_with_tfds.py

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

bench-lerobot: .venv-lerobot/ready
	.venv-lerobot/bin/python -m benchmarks datasets --cpu $(ARGS)

bench-ray: .venv-bench-ray/ready
	.venv-bench-ray/bin/python -m benchmarks.local_ray .venv-bench-ray/bin/python -m benchmarks shards $(ARGS)

bench-tf: .venv-tf/ready
	.venv-tf/bin/python -m benchmarks tf $(ARGS)
	.venv-tf/bin/python -m benchmarks robot_files -k RLDS $(ARGS)

clean:
	rm -rf .venv .venv-* build dist src/*.egg-info

.venv-demo/ready: INSTALL = -e .
.venv/ready: INSTALL = -e ".[test]"
.venv-frameworks/ready: INSTALL = "$(TORCH)" -e ".[test-frameworks]"
.venv-bench/ready: INSTALL = "$(TORCH)" -e ".[bench]"
.venv-ray/ready: INSTALL = -e ".[test-ray]"
.venv-bench-ray/ready: INSTALL = "$(TORCH)" -e ".[bench-ray]"
.venv-lerobot/ready: INSTALL = -r tests/peers/requirements-lerobot.txt -e .
.venv-tfds/ready: INSTALL = -r tests/peers/requirements-tfds.txt -e .
.venv-tf/ready: INSTALL = -r benchmarks/requirements-tf.txt -e .

%/ready: setup.cfg
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install -q $(INSTALL) $(PINS)
	touch $@
