EXTENSION = morphreg
MODULE_big = morphreg

# VPATH builds run this file from another directory.
here := $(dir $(firstword $(MAKEFILE_LIST)))
in_tree = $(sort $(patsubst $(here)%,%,$(wildcard $(addprefix $(here),$(1)))))

# The control file is the one place where the version is written.
EXTVERSION := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" $(here)morphreg.control)

OBJS = $(patsubst %.c,%.o,$(call in_tree,src/*.c src/*/*.c src/*/*/*.c))
PG_CPPFLAGS = -I$(here)src -DMORPHREG_VERSION='"$(EXTVERSION)"'

SQL_PARTS = $(patsubst %,sql/install/%.sql,core directory ring chain idempotency pool access)
DATA_built = morphreg--$(EXTVERSION).sql
DATA = $(call in_tree,sql/updates/*.sql)

REGRESS = $(basename $(notdir $(call in_tree,sql/*.sql)))
REGRESS_OPTS = --load-extension=morphreg --encoding=UTF8 --no-locale
ISOLATION = $(basename $(notdir $(call in_tree,test/isolation/specs/*.spec)))
ISOLATION_OPTS := $(REGRESS_OPTS) --inputdir=$(here)test/isolation

PG_CONFIG ?= pg_config
PGXS := $(wildcard $(shell $(PG_CONFIG) --pgxs 2>/dev/null))
ifdef PGXS
include $(PGXS)
else
# "make test" and "make demo" must get far enough to install PostgreSQL.
all install installcheck clean:
	$(error "$(PG_CONFIG) --pgxs" finds no PGXS: install PostgreSQL's development files, or set PG_CONFIG)
endif

SHLIB_LINK += $(filter -lcrypto,$(LIBS))

# The server loads libraries into one namespace: export only the entry points.
ifeq ($(PORTNAME),linux)
SHLIB_LINK += -Wl,--version-script=$(here)src/exports.map
endif

$(OBJS): $(call in_tree,src/*.h src/*/*.h src/*/*/*.h) morphreg.control

# A VPATH build starts without the directories of its objects.
$(OBJS): | object-directories
.PHONY: object-directories
object-directories:
	@$(MKDIR_P) $(sort $(dir $(OBJS)))

$(DATA_built): $(SQL_PARTS)
	cat $^ > $@

include $(here)scripts/dev.mk
