# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
TORCH ?= torch==2.13.0
PINS ?=

.PHONY: demo test test-frameworks test-ray bench bench-ray bench-tf clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py $(if $(FILE),"$$FILE")

test: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/pytest -q

test-frameworks: .venv-frameworks/ready
	.venv-frameworks/bin/pytest -q tests/integrations

# Ray reaches outside the machine by default, so it runs in a network namespace with only loopback.
test-ray: .venv-ray/ready
	.venv-ray/bin/python -m benchmarks.local_ray .venv-ray/bin/pytest -q tests/integrations/ray

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

bench-ray: .venv-bench-ray/ready
	.venv-bench-ray/bin/python -m benchmarks.local_ray .venv-bench-ray/bin/python -m benchmarks shards $(ARGS)

bench-tf: .venv-tf/ready
	.venv-tf/bin/python -m benchmarks tf $(ARGS)

clean:
	rm -rf .venv .venv-* build dist src/*.egg-info

.venv-demo/ready: INSTALL = -e .
.venv/ready: INSTALL = -e ".[test]"
.venv-frameworks/ready: INSTALL = "$(TORCH)" -e ".[test-frameworks]"
.venv-bench/ready: INSTALL = "$(TORCH)" -e ".[bench]"
.venv-ray/ready: INSTALL = -e ".[test-ray]"
.venv-bench-ray/ready: INSTALL = "$(TORCH)" -e ".[bench-ray]"
.venv-tf/ready: INSTALL = -r benchmarks/requirements-tf.txt -e .

%/ready: setup.cfg
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install -q $(INSTALL) $(PINS)
	touch $@
