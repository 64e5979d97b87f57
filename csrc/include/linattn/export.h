#pragma once

#define LINATTN_API __attribute__((visibility("default")))
