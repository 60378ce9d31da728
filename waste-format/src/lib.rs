//! The WASTE container format: configs, validated views and the writer.
