# From the checkout: conda env create -f environment.yml && conda activate leafkit
name: leafkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - pip:
      - -e .[dev]  # pyproject.toml lists the libraries
      - spams-bin>=2.6; sys_platform == "linux" and platform_machine == "x86_64"
