//! KDA, MLA and grouped-query attention, with their state.
