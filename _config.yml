title: Bug or rounding?
author: the aria-tiny-lab contributors
copyright: "2026"
only_build_toc_files: true
exclude_patterns: [_build, ".*", "**/.ipynb_checkpoints", README.md]

execute:
  execute_notebooks: cache
  timeout: -1  # a real checkpoint can take long to fetch

parse:
  myst_enable_extensions: [colon_fence, dollarmath]

sphinx:
  local_extensions:
    book_site: scripts
  config:
    # Listed in full to leave out sphinx_thebe, which loads a script from the network.
    extensions:
      - book_site
      - jupyter_book
      - myst_nb
      - sphinx_book_theme
      - sphinx_comments
      - sphinx_copybutton
      - sphinx_design
      - sphinx_external_toc
      - sphinx_togglebutton
      - sphinxcontrib.katex
    html_static_path: [book/_static]
    html_css_files: [book.css]
    html_js_files: [book.js]
    templates_path: [book/_templates]
    html_context:
      default_mode: auto  # left empty, the theme logs an error on every page
    html_theme_options:
      navbar_persistent: []  # or there are two search boxes
      home_page_in_toc: true
      use_download_button: true
    katex_css_path: katex/katex.min.css
    myst_heading_anchors: 3
    myst_heading_slug_func: book_site.heading_anchor
    nb_execution_raise_on_error: true
    nb_execution_show_tb: true
    nb_merge_streams: true
    nb_code_prompt_show: Show the code
    nb_code_prompt_hide: Hide the code
