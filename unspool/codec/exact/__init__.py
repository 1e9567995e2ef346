"""The exact method: lossless and bounded-error coding, with a small integer model fitted to each page.

Each band's values become ranks among its `levels`, which is the only place where an error bound loses anything. The
`wavefront` predicts each rank from its neighbours, and `rans` codes what is left with the model's `tables`.
"""
