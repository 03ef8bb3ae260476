# Installing, and the Debian package. The programs find each other and their files from where they lie, so an installed
# tree can be moved.
PREFIX ?= /usr/local
TOP     = $(DESTDIR)$(PREFIX)
DEB    ?= $(BUILD)

.PHONY: install uninstall deb

$(BUILD)/gradpipe.1: scripts/manual-page $(PROGRAMS) $(SHIPPED:%=$(BUILD)/share/gradpipe/%)
	scripts/manual-page $(BUILD)/bin >$@

install: all $(BUILD)/gradpipe.1
	install -D -t "$(TOP)/bin" $(PROGRAMS)
	install -D -t "$(TOP)/lib/gradpipe" $(HELPER)
	$(if $(PLUGINS),install -D -m 644 -t "$(TOP)/lib/gradpipe" $(PLUGINS))
	for file in $(SHIPPED); do \
	    install -D -m 644 $(BUILD)/share/gradpipe/$$file "$(TOP)/share/gradpipe/$$file" || exit; done
	install -D -m 644 -t "$(TOP)/share/man/man1" $(BUILD)/gradpipe.1
	install -D -m 644 scripts/completion.bash "$(TOP)/share/bash-completion/completions/gradpipe"
	install -D -m 644 -t "$(TOP)/share/doc/gradpipe" README.md CHANGELOG.md LICENSE
	$(if $(filter %/cudnn.so,$(PLUGINS)),find $(CUDNN_FRONTEND)/.. -maxdepth 2 -type f \( -name 'LICENSE*' -o -name NOTICE \) \
	    -exec install -D -m 644 -t "$(TOP)/share/doc/gradpipe/cudnn-frontend" {} +)
	install -D -m 644 -t "$(TOP)/share/doc/gradpipe/docs" $(wildcard docs/*.md)
	install -D -m 644 -t "$(TOP)/share/doc/gradpipe/examples" $(wildcard examples/*.*)

uninstall:
	rm -f $(foreach program,$(notdir $(PROGRAMS)),"$(TOP)/bin/$(program)")
	rm -f "$(TOP)/share/man/man1/gradpipe.1" "$(TOP)/share/bash-completion/completions/gradpipe"
	rm -rf "$(TOP)/lib/gradpipe" "$(TOP)/share/gradpipe" "$(TOP)/share/doc/gradpipe"

deb: all $(BUILD)/gradpipe.1
	rm -rf $(BUILD)/deb
	+$(MAKE) --no-print-directory install DESTDIR=$(BUILD)/deb PREFIX=/usr
	scripts/deb $(BUILD)/deb "$(DEB)"
	rm -rf $(BUILD)/deb
