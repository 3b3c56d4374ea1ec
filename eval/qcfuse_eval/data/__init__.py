"""Questions with passages: data sets, generated tasks and the sample corpus."""
