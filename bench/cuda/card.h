/* card.h: what the card can do at best. Both give 0 if they fail. */
#pragma once

double read_bytes_per_second(void);
/* Of a large binary16 product through cuBLAS, on random values. */
double flops_per_second(void);
