//! A bounded cache of expert records, with reads in flight.
