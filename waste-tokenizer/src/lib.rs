//! Tokenizers and chat formats for WASTE models.
