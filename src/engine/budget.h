/* budget.h: include engine.h instead. */
#pragma once
#include "engine/engine.h"
