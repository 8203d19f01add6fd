format: jb-book
root: book/index
parts:
  - caption: Start
    chapters:
      - file: book/contents
      - file: book/setup
  - caption: "Part one: Aria"
    chapters:
      - file: notebooks/01_tensor_parallelism
      - file: notebooks/02_aria_symptom
      - file: notebooks/03_five_suspects
      - file: notebooks/04_the_catch
      - file: notebooks/05_half_working
      - file: book/real_aria
  - caption: "Part two: AITER"
    chapters:
      - file: notebooks/06_mixtral_drift
      - file: notebooks/07_bfloat16
      - file: notebooks/08_published_proof
      - file: notebooks/09_which_kernel
      - file: notebooks/10_real_kernel
      - file: notebooks/11_what_fails
      - file: notebooks/12_stable_test
  - caption: "Part three: your model"
    chapters:
      - file: notebooks/13_diagnosis
      - file: notebooks/14_your_model
      - file: notebooks/15_mysteries
      - file: notebooks/16_survey
  - caption: "Part four: under load"
    chapters:
      - file: notebooks/17_the_prompt
      - file: notebooks/18_the_scheduler
      - file: notebooks/19_quantisation
      - file: notebooks/20_inside_a_kernel
      - file: notebooks/21_bisect
      - file: notebooks/22_load_mysteries
      - file: notebooks/23_rollout_and_trainer
  - caption: Keep at hand
    chapters:
      - file: book/field_guide
      - file: book/checking
      - file: book/requests
      - file: book/own_model
      - file: book/quantisation
      - file: book/glossary
      - file: book/teaching
  - caption: Reference
    chapters:
      - file: book/commands
      - file: book/api
      - file: book/verdicts
      - file: book/servers
      - file: book/sampled_logprobs
      - file: book/testing
      - file: book/trace_format
      - file: book/machine_code
      - file: book/limits
      - file: book/benchmarks
      - file: book/real_faults
      - file: book/contributing
