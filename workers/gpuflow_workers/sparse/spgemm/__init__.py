"""Sparse x sparse, a row at a time, after Gustavson (1978).

Each entry adds its terms in the order of the left row's columns, rounding every product and every
sum. So its bits are the same on any split and on either kind of device.
"""
