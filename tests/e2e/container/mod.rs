//! What a process sees inside its container.
