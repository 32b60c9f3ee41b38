site_name: Sottovoce
site_dir: build/manual
use_directory_urls: false  # so that it opens from a folder, with no server
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from a CDN
  prev_next_buttons_location: none
extra_css: [manual.css]
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
nav:
  - index.md
  - tutorial.md
  - Researchers: [data.md, dictionary.md, audio.md, tasks.md, simulate.md, backbones.md, evaluate.md, python.md, consortium.md]
  - Reviewers: [results.md, methods.md, ablations.md, pretraining.md, performance.md]
  - Privacy officers: [privacy.md, site.md, secure-aggregation.md]
  - Hospital IT: [deploy.md, deploy-server.md, deploy-site.md, hub.md, containers.md, pi.md, devices.md, licences.md]
  - To print: [ward.md, wearer.md]
  - Reference: [reference.md, study.md, formats.md, limits.md, glossary.md, architecture.md]
  - Project: [CHANGELOG.md, SECURITY.md, CONTRIBUTING.md]
