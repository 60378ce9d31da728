//! Direct reads, aligned buffers, a reader pool, and RAM and CPU detection.
