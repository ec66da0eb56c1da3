"""The Hopper family: TMA, wgmma and warp specialisation. Its source is native/hopper/."""
