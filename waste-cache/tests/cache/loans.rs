use crate::support::{RECORD, cache, decode, heat, readers};

const SLOT: u64 = RECORD as u64;

#[test]
fn a_loan_takes_unused_memory_and_then_the_coldest_slots() {
    let (mut cache, _) = cache(12, readers(2));
    let lender = cache.lender(SLOT / 2, 3);
    // The hot experts get the highest addresses, so they have to move.
    decode(&mut cache, 0, 0..8);
    heat(&mut cache, 1, 0..4);

    let mut loan = lender.borrow(SLOT / 2);
    assert_eq!(cache.slots(), 12);
    loan.resize(7 * SLOT + SLOT / 2 + 1);
    assert_eq!((cache.slots(), decode(&mut cache, 1, 0..4)), (4, 4));
    assert_eq!(cache.hotlist().entries().len(), 12);

    let more = lender.borrow(u64::MAX);
    assert_eq!((lender.slots(), lender.borrowed_bytes()), (3, u64::MAX));
    decode(&mut cache, 2, 0..20);
    drop((loan, more));
    decode(&mut cache, 3, 0..9);
    assert_eq!((cache.slots(), decode(&mut cache, 3, 0..9)), (12, 9));
}

#[test]
fn a_loan_may_outlive_its_cache() {
    let (mut cache, _) = cache(4, readers(1));
    let lender = cache.lender(0, 1);
    let mut loan = lender.borrow(SLOT);
    drop(cache);
    loan.resize(2 * SLOT);
    assert_eq!((loan.bytes(), lender.slots()), (2 * SLOT, 0));
}
