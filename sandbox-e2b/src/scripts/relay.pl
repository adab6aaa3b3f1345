# Joins stdin and stdout to a port on loopback, and prints + once it is connected. Perl is in every
# Debian and Ubuntu image and, unlike a shell, can close one direction of a socket.
use strict;
use Socket qw(:DEFAULT IPPROTO_TCP TCP_NODELAY);

my ($port, $socket) = @ARGV;
socket($socket, AF_INET, SOCK_STREAM, 0) && connect($socket, pack_sockaddr_in($port, INADDR_LOOPBACK))
  or socket($socket, AF_INET6, SOCK_STREAM, 0)
  && connect($socket, Socket::pack_sockaddr_in6($port, Socket::IN6ADDR_LOOPBACK()))
  or exit 7;
setsockopt($socket, IPPROTO_TCP, TCP_NODELAY, 1);

sub copy {
    my ($from, $to) = @_;
    while (sysread $from, my $bytes, 65536) {
        substr($bytes, 0, syswrite($to, $bytes) // return) = '' while length $bytes;
    }
}

my $writer = fork // exit 1;
if (!$writer) {
    copy(\*STDIN, $socket);
    shutdown $socket, 1;
    exit;
}
syswrite STDOUT, '+';
copy($socket, \*STDOUT);
kill 'KILL', $writer;
