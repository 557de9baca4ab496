"""Sparse x sparse, a row at a time, after Gustavson (1978).

Each entry adds its terms in the order of the left row's columns, rounding every product and every
sum. So its bits are the same on any split and on either kind of device.

A rank multiplies its rows of A by its rows of B and by a halo of other ranks' rows. It counts each
row's entries, finds their columns, and sums their values. The last step works for any pattern of
the result, so it also serves new values and masks. Zeros that a product should drop stay until
something asks for its entries.
"""
