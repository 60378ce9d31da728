//! The arguments of `waste chat`.

use clap::Args;

use super::Shared;

#[derive(Debug, Args)]
pub struct Chat {
    #[command(flatten)]
    pub shared: Shared,
    /// Neither read nor write the history of what is typed [env: WASTE_NO_HISTORY]
    #[arg(long)]
    pub no_history: bool,
}
