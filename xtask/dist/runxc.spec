# pack.sh has laid the files out already.
%global __os_install_post %{nil}
%global _build_id_links none
%global _rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm

Name: runxc
Version: %{version}
Release: 1
Summary: OCI runtime that runs containers in KVM micro-VMs
License: Apache-2.0 AND GPL-2.0-only AND LGPL-2.1-only
AutoReqProv: no

%description
Each container gets a VM in which Linux is a library OS. Use it in place of
runc, as in "podman run --runtime runxc".

%postun
[ "$1" != 0 ] || rm -rf /run/runxc-templates /var/cache/runxc

%files
/etc/containers/containers.conf.d/50-runxc.conf
/usr/bin/*
/usr/lib/runxc
/usr/lib/systemd/system/*
/usr/share/bash-completion/completions/*
/usr/share/doc/runxc
/usr/share/fish/vendor_completions.d/*
/usr/share/man/man1/*
/usr/share/runxc
/usr/share/zsh/site-functions/*
