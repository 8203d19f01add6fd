"""The models that are built here and not fetched, each with the function that builds it and returns its folder."""

BUILT_IN = {
    "tiny-aria": "aria_tiny_lab.incidents.aria.model:tiny_aria",
    "tiny-mixtral": "aria_tiny_lab.incidents.rms_norm.model:tiny_mixtral",
}
