"""World models, and the acting and learning that they share. Equation numbers are those of Mazzaglia et al. (2021).

Shapes: ``L`` sequence length, ``B`` batch size, ``U`` distinct frames in a batch, ``H`` horizon,
``N`` imagined trajectories, ``A`` encoded action size, ``F`` frame features, ``S`` state size, ``E`` embedding size.
"""
