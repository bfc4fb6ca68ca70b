"""The study of Xu, Rusnak and Kaplan (2026): its tasks, presets, claims and published results."""
