# conda env create -f environment.yml && conda activate aria-tiny-lab && make book PYTHON=python
name: aria-tiny-lab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - make
  - pip
  # vLLM's own wheel pins its torch, so both come through pip. Drop ",vllm" for the light set-up.
  - pip:
      - -e .[book,test,dev,vllm]
