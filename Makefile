EXTENSION = morphreg
MODULE_big = morphreg

# VPATH builds run this file from another directory.
here := $(dir $(firstword $(MAKEFILE_LIST)))
in_tree = $(sort $(patsubst $(here)%,%,$(wildcard $(addprefix $(here),$(1)))))

# The control file is the one place where the version is written.
EXTVERSION := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" $(here)morphreg.control)

OBJS = $(patsubst %.c,%.o,$(call in_tree,src/*.c src/*/*.c))
PG_CPPFLAGS = -I$(here)src -DMORPHREG_VERSION='"$(EXTVERSION)"'

SQL_PARTS = $(patsubst %,sql/install/%.sql,core directory ring chain idempotency pool access)
DATA_built = morphreg--$(EXTVERSION).sql

REGRESS = $(basename $(notdir $(call in_tree,sql/*.sql)))
REGRESS_OPTS = --load-extension=morphreg --encoding=UTF8 --no-locale

PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)

# The server loads libraries into one namespace: export only the entry points.
ifeq ($(PORTNAME),linux)
SHLIB_LINK += -Wl,--version-script=$(here)src/exports.map
endif

$(OBJS): $(call in_tree,src/*.h src/*/*.h) morphreg.control

$(DATA_built): $(SQL_PARTS)
	cat $^ > $@
