//! Puts a verdict into words.

use std::fmt::{self, Display, Formatter};

use waste_io::{format_size_down, format_size_up};

use super::{Advice, Change, Resource, Shortfall, Verdict};
use crate::{Bottleneck, Estimate, Fit};

impl Display for Verdict {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(decode) = self.estimate.decode.filter(|_| self.fits()) else {
            let reasons = Vec::from_iter(self.shortfalls.iter().map(Shortfall::to_string));
            write!(f, "It does not fit, since {}; ", reasons.join(", and "))?;
            return match self.advice {
                Some(Advice { change, decode }) => {
                    write!(f, "with {change} it would run at {}.", self.speed(decode))
                }
                None => f.write_str("no single change would make it fit."),
            };
        };
        let place = match self.estimate.fit {
            Fit::Whole => " whole in RAM",
            Fit::StreamsExperts => ", with its experts streamed from disk,",
            Fit::StreamsTrunk | Fit::No => " only with its trunk streamed from disk too,",
        };
        write!(
            f,
            "It fits{place} and runs at {}, limited by {}; ",
            self.speed(decode),
            self.limit()
        )?;
        match self.advice {
            Some(Advice { change, decode }) => {
                write!(
                    f,
                    "{change} would help most, giving about {}.",
                    Estimate::format_speed(decode)
                )
            }
            None => f.write_str("no single change would make it much faster."),
        }
    }
}

impl Verdict {
    fn speed(&self, decode: f64) -> String {
        let number = Estimate::format_speed(decode);
        let basis = if self.is_measured { "from a measurement" } else { "estimated" };
        format!("about {number} token{} a second ({basis})", if number == "1" { "" } else { "s" })
    }

    fn limit(&self) -> String {
        let rate = format_rate(self.disk);
        match self.estimate.bottleneck {
            Some(Bottleneck::Disk) if self.is_measured => format!("the drive's {rate}"),
            Some(Bottleneck::Disk) => format!("the drive, taken to read {rate}"),
            Some(Bottleneck::Memory) => "the speed of the memory".to_owned(),
            _ if self.cores == 1 => "the one core in use".to_owned(),
            _ => format!("the {} cores in use", self.cores),
        }
    }
}

/// It is displayed as a clause.
impl Display for Shortfall {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (needed, there) = (format_size_up(self.needed), format_size_down(self.available));
        match &self.resource {
            Resource::Ram => write!(f, "it needs {needed} of RAM and this machine has {there}"),
            Resource::FreeRam => write!(f, "it needs {needed} of RAM and only {there} is free"),
            Resource::Budget => write!(f, "it needs {needed} of RAM and the budget is {there}"),
            Resource::RamForBudget => {
                write!(f, "the budget of {needed} is more than this machine's {there} of RAM")
            }
            Resource::Disk(dir) => {
                write!(f, "it needs {needed} of disk and {} has room for {there}", dir.display())
            }
        }
    }
}

/// It is displayed as a noun phrase, which may be a flag of the `waste` command.
impl Display for Change {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Budget(bytes) if bytes.is_multiple_of(1 << 30) => {
                write!(f, "--budget {}G", bytes >> 30)
            }
            Self::Budget(bytes) => write!(f, "--budget {}M", bytes.div_ceil(1 << 20)),
            Self::AutomaticBudget => f.write_str("the automatic budget (no --budget)"),
            Self::NoGpu => f.write_str("--gpu off"),
            Self::StreamTrunk => f.write_str("--stream-trunk"),
            Self::Context(positions) => write!(f, "--ctx {positions}"),
            Self::Threads(threads) => write!(f, "--threads {threads}"),
            Self::Fit(bytes) => {
                let (unit, name) = if bytes < 1_000_000_000 { (1e6, "MB") } else { (1e9, "GB") };
                write!(f, "--fit {}{name} (at a cost in quality)", bytes as f64 / unit)
            }
            Self::FreeRam => f.write_str("the RAM that other programs hold"),
            Self::FreeDisk(bytes) => write!(f, "{} more of free disk", format_size_up(bytes)),
            Self::Ram(bytes) => write!(f, "{} GiB of RAM", bytes.div_ceil(1 << 30)),
            Self::Cores(cores) => write!(f, "a processor with {cores} cores"),
            Self::FasterDrive(rate) => write!(f, "an SSD that reads {}", format_rate(rate as f64)),
            Self::SecondDrive => f.write_str("one more drive as a --mirror"),
        }
    }
}

fn format_rate(bytes_per_second: f64) -> String {
    format!("{} GB/s", Estimate::format_speed(bytes_per_second / 1e9))
}
